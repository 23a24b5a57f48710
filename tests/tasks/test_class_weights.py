import pytest
import torch
import torch.nn.functional as F

from mpt.errors import InputError
from mpt.tasks.criterion import Criterion
from tests.support import toys
from tests.support.building import configure
from tests.support.oracle import assert_weights, in_order, job, seeded, sgd, toy


def criterion(target, **args):
    return Criterion(configure(toy("points"), loss={"target": f"torch.nn{target}", "args": args}))


@pytest.mark.parametrize(
    ("target", "args"),
    [
        ("torch.nn:CrossEntropyLoss", {"weight": [0, 1, 9], "label_smoothing": 0.0}),
        ("torch.nn.functional:cross_entropy", {"weight": [0.2, 1, 9], "label_smoothing": 0.1}),
        ("torch.nn:CrossEntropyLoss", {"ignore_index": 1}),
    ],
)
def test_three_workers_with_micro_batches_give_the_whole_batchs_weighted_mean(pool, tmp_path, target, args):
    points, model = toys.points(), seeded(toys.mlp)
    plain = args | ({"weight": torch.tensor(args["weight"]).float()} if "weight" in args else {})
    optimizer = sgd(model.parameters())
    for indices in in_order(epochs=1):
        optimizer.zero_grad()
        F.cross_entropy(model(points[indices][0]), points[indices][1], **plain).backward()
        optimizer.step()
    config = job(
        loss={"target": target, "args": args},
        data={"val": toy("points")},
        train={"epochs": 1, "micro_batch_size": 1},
        distributed={"workers": 3},
    )
    run = pool.train(config, tmp_path / "run")
    assert_weights(run.weights(), model)
    expected = F.cross_entropy(model(points[:][0]), points[:][1], **plain).item()
    assert run.metrics["val_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("target", [":BCEWithLogitsLoss", ".functional:binary_cross_entropy_with_logits"])
def test_a_positive_weight_may_be_a_list_and_half_scores_are_widened(target):
    scores, labels = torch.tensor([[1.0, -2.0]]), torch.tensor([[1.0, 1.0]])
    expected = F.binary_cross_entropy_with_logits(scores, labels, pos_weight=torch.tensor([2.0, 3.0]))
    assert criterion(target, pos_weight=[2, 3])(scores.half(), labels, 1, False).loss == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"weight": [1, 2]}, "has 2 numbers, but the model scores 3 classes"),
        ({"weight": [1, -2, 1]}, "none negative"),
        ({"weight": "balanced"}, "must be a list of numbers"),
        ({"weights": [1, 2, 3]}, "loss.args: .*weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(args, message):
    with pytest.raises(InputError, match=message):
        criterion(":CrossEntropyLoss", **args)(torch.zeros(1, 3), torch.tensor([0]), 1, False)

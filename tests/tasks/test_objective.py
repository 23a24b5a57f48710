import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mpt.errors import InputError
from mpt.tasks.output import read_output
from tests.support import user_data
from tests.support.building import everything_of, whole

POINTS = "tests.support.toys:points"
USER = "tests.support.user_data"


def objective(**keys):
    return everything_of(POINTS, **keys)[2]


def scored(output, target, **keys):
    return objective(**keys).evaluate(nn.Identity(), (output, target), len(output))


@pytest.mark.parametrize(("shape", "axis"), [((6, 4), 1), ((6, 5, 4), 2), ((6, 4, 3, 2), 1)])
def test_cross_entropy_is_torchs_and_weighs_by_counted_targets(shape, axis):
    output = torch.randn(shape)
    target = torch.randint(4, output.sum(axis).shape)
    target[:2] = -100
    result = scored(output, target)
    torch.testing.assert_close(result.loss, F.cross_entropy(output.movedim(axis, 1), target))
    assert result.weight == target[2:].numel()
    accuracy = (output.argmax(axis) == target)[2:].double().mean().item()
    metrics = objective().metrics({"loss": 1.0}, result.sums)
    assert metrics == pytest.approx({"val_loss": 1.0, "val_accuracy": accuracy})


def test_a_fully_masked_batch_gives_nothing_and_no_nan():
    output = torch.randn(2, 3, requires_grad=True)
    result = scored(output, torch.full((2,), -100))
    result.loss.backward()
    assert (result.loss, result.weight, output.grad.abs().sum()) == (0, 0, 0)


def test_soft_targets_are_probabilities():
    output, target = torch.randn(4, 3), torch.rand(4, 3).softmax(1)
    torch.testing.assert_close(scored(output, target).loss, F.cross_entropy(output, target))


@pytest.mark.parametrize(
    ("name", "oracle"), [("mse", F.mse_loss), ("l1", F.l1_loss), ("bce", F.binary_cross_entropy_with_logits)]
)
def test_a_column_of_outputs_is_not_broadcast_against_its_targets(name, oracle):
    output, target = torch.randn(5, 1), torch.tensor([0, 1, 1, 0, 1])
    torch.testing.assert_close(scored(output, target, loss=name).loss, oracle(output[:, 0], target.float()))
    with pytest.raises(InputError, match="one shape"):
        scored(torch.randn(5, 5), target, loss=name)


@pytest.mark.parametrize(("ops", "dtype"), [(["loss"], torch.float32), ([], torch.bfloat16)])
def test_a_users_loss_runs_in_fp32_when_fp32_ops_says_so(ops, dtype):
    half = torch.randn(1, 1).bfloat16()
    with torch.autocast("cpu"):
        result = scored(half, torch.ones(1, 1), loss="torch:matmul", precision={"fp32_ops": ops})
    assert result.loss.dtype == dtype


def test_a_loss_class_is_built_from_its_args():
    output, target = torch.randn(4, 3), torch.arange(4) % 3
    loss = {"target": "torch.nn:CrossEntropyLoss", "args": {"label_smoothing": 0.2}}
    torch.testing.assert_close(
        scored(output, target, loss=loss).loss, F.cross_entropy(output, target, label_smoothing=0.2)
    )


def test_a_step_may_give_a_weight_and_scalars():
    loss = torch.ones((), requires_grad=True)
    assert read_output(loss, 7, "step").weight == 7
    output = read_output({"loss": loss, "weight": 3, "kl": 2 * loss}, 7, "step")
    assert (output.weight, output.scalars) == (3, {"kl": 2}) and not output.scalars["kl"].requires_grad


@pytest.mark.parametrize(
    "result", [None, 0.5, torch.ones(2), {"kl": 1}, {"loss": torch.ones(1), "x": torch.ones(2)}]
)
def test_a_step_that_returns_something_else_is_told_so(result):
    with pytest.raises(InputError, match="`step`"):
        read_output(result, 1, "step")


def test_targets_that_do_not_fit_the_model_get_advice():
    with pytest.raises(InputError, match="label 3, but the model scores 3 classes"):
        scored(torch.randn(2, 3), torch.tensor([0, 3]))
    with pytest.raises(InputError, match="set loss: mse"):
        scored(torch.randn(2, 3), torch.rand(2))
    with pytest.raises(InputError, match="set `step`"):
        objective().train(nn.Identity(), torch.ones(2), 2)


def test_a_language_model_reports_perplexity(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    language = everything_of(tmp_path / "a.txt", model={"name": "gpt"})[2]
    assert language.metrics({"loss": 2.0}, {})["val_perplexity"] == math.exp(2)
    assert language.metrics({"loss": 1e4}, {})["val_perplexity"] == math.inf


def test_miou_over_two_workers_is_one_processs(pool, tmp_path):
    layer = {"in_channels": 2, "out_channels": 3, "kernel_size": 1}
    keys = {
        "step": f"{USER}:segment_step",
        "eval_step": f"{USER}:segment_eval_step",
        "metrics": f"{USER}:miou",
    }
    keys |= {"model": {"target": "torch.nn:Conv2d", "args": layer}, "precision": {"mode": "fp32"}}
    job = keys | {
        "data": {"train": f"{USER}:segments", "val": {"target": f"{USER}:segments", "args": {"size": 11}}},
        "optimizer": {"lr": 0.1},
        "train": {"epochs": 2, "batch_size": 6, "eval_batch_size": 4},
        "distributed": {"workers": 2},
    }
    run = pool.train(job, tmp_path / "run")
    model = nn.Conv2d(**layer)
    model.load_state_dict(run.weights())
    batch = whole(everything_of(job["data"]["val"], **keys)[0].train)
    alone = user_data.segment_eval_step(model, batch)
    expected = {"val_loss": alone["loss"].item(), "val_miou": user_data.miou(alone["sums"])["miou"].item()}
    assert run.metrics == pytest.approx(expected, abs=1e-6)


def test_void_targets_are_left_out_of_the_accuracy():
    loss = {"target": "torch.nn:CrossEntropyLoss", "args": {"ignore_index": 255}}
    sums = scored(torch.eye(3), torch.tensor([0, 1, 255]), loss=loss).sums
    assert objective().metrics({"loss": 0.0}, sums)["val_accuracy"] == 1

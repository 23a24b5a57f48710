import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mpt.errors import InputError
from tests.support import toys
from tests.support.building import everything_of, whole

TOYS = "tests.support.toys"
MLP = {"target": f"{TOYS}:mlp"}


def built(train=f"{TOYS}:points", **model):
    return everything_of(train, model=model)[1]


@pytest.mark.parametrize(
    ("name", "train", "shape"),
    [
        ("mlp", f"{TOYS}:points", (50, 3)),
        ("mlp", f"{TOYS}:images", (24, 3)),
        ("cnn", f"{TOYS}:images", (24, 3)),
        ("gpt", f"{TOYS}:sentences", (30, 12, 11)),
    ],
)
def test_built_in_models_size_themselves_and_learn(name, train, shape):
    data, model, objective = everything_of(train, model={"name": name, "args": {"width": 16, "depth": 2}})
    batch = whole(data.train)
    assert model.module(batch[0]).shape == shape
    optimizer, losses = torch.optim.SGD(model.module.parameters(), 0.1, momentum=0.9), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(objective.train(model.module, batch, shape[0]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize(
    ("name", "image", "parameters"),
    [("mlp", (28, 28), 1.9e6), ("cnn", (28, 28), 0.5e6), ("cnn", (99, 64, 3), 0.5e6)],
)
def test_default_sizes(tmp_path, name, image, parameters):
    np.savez(tmp_path / "a.npz", x=np.zeros((10, *image), np.uint8), y=np.arange(10))
    data, model, _ = everything_of(tmp_path / "a.npz", model={"name": name})
    assert model.module(whole(data.train)[0]).shape == (10, 10)
    assert sum(p.numel() for p in model.module.parameters()) == pytest.approx(parameters, rel=0.06)


def test_a_regression_gets_one_output_for_each_target(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 5)), y=np.ones((4, 2)))
    assert (
        everything_of(tmp_path / "a.npz", model={"name": "mlp"}, loss="mse")[1].module.head.out_features == 2
    )


def test_the_gpt_cannot_see_ahead():
    model = built(f"{TOYS}:sentences", name="gpt").module
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


def test_a_users_model_is_built_as_a_seeded_script_would():
    torch.manual_seed(0)
    expected = toys.mlp().state_dict()
    torch.testing.assert_close(built(**MLP).module.state_dict(), expected)


def test_freeze_takes_globs():
    module = built(**MLP, freeze=["0.*"]).module
    assert [name for name, p in module.named_parameters() if p.requires_grad] == ["4.weight", "4.bias"]


def test_init_from_loads_what_fits_and_names_the_rest(tmp_path):
    saved = {"module.0.weight": torch.ones(40, 8), "0.bias": torch.ones(40), "4.weight": torch.ones(9, 40)}
    save_file(saved | {"old": torch.ones(1)}, tmp_path / "w.safetensors")
    model = built(**MLP, init_from=str(tmp_path / "w.safetensors"))
    assert model.module[0].weight.eq(1).all() and not model.module[4].weight.eq(1).any()
    assert [note.message.rpartition(": ")[2] for note in model.notes] == ["4.weight.", "4.bias.", "old."]
    with pytest.raises(InputError, match=r"nothing in .* fits"):
        built(name="mlp", init_from=str(tmp_path / "w.safetensors"))


def test_init_from_an_earlier_run_includes_its_frozen_weights(pool, tmp_path):
    job = {"model": MLP | {"freeze": ["0.*"]}, "data": {"train": f"{TOYS}:points"}, "seed": 5}
    run = pool.train(job | {"precision": {"mode": "fp32"}}, tmp_path / "run")
    model = built(**MLP, init_from=str(run.folder))
    torch.testing.assert_close(model.module.state_dict(), run.weights())
    assert not model.notes


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"target": "torch.nn:SyncBatchNorm", "args": {"num_features": 2}}, "Use BatchNorm or GroupNorm"),
        ({"target": "torch.nn:LazyLinear", "args": {"out_features": 2}}, "no shape yet"),
        ({"target": "builtins:dict"}, r"must return an nn\.Module"),
        (MLP | {"freeze": ["*"]}, "every parameter is frozen"),
        (MLP | {"freeze": ["head.*"]}, "matches nothing"),
        ({"name": "mlp", "args": {"widht": 3}}, 'did you mean "width"'),
        ({"name": "mlp", "args": {"width": 0}}, "positive whole number"),
        ({"name": "cnn"}, "needs images"),
        ({"name": "gpt"}, "needs text"),
    ],
)
def test_unusable_models_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        built(**model)

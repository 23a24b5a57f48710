import pytest
import torch
from safetensors.torch import load_file

from tests.support import toys
from tests.support.memory_toys import memory_toy, wide_convnet
from tests.support.oracle import assert_weights, in_order, job, plain_loop, seeded, toy

bnb = pytest.importorskip("bitsandbytes")

EIGHT_BIT = {"name": "adamw-8bit", "lr": 0.01, "weight_decay": 0.1}


def trained(model, data, batches=None):
    plain_loop(model, data, batches, bnb.optim.AdamW8bit(model.parameters(), 0.01, weight_decay=0.1))
    return model


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_it_is_bitsandbytes_own_through_a_resume(pool, tmp_path, sharding):
    # One worker, since the last bit of a summed gradient can move a moment to the next 8-bit level.
    config = job(model=toy("mlp", width=600), optimizer=EIGHT_BIT, distributed={"workers": 1})
    pool.train(config, tmp_path / "run", stop_after=4)
    [checkpoint] = (tmp_path / "run/checkpoints").iterdir()
    assert torch.uint8 in {each.dtype for each in load_file(checkpoint / "optimizer.safetensors").values()}
    config["distributed"]["sharding"] = sharding
    run = pool.train(config, tmp_path / "run", resume=True)
    assert_weights(run.weights(), trained(seeded(toys.mlp, width=600), toys.points()), 1e-3)


def test_weights_in_channels_last_are_updated(pool, tmp_path):
    sections = {"data": {"train": toy("images")}, "train": {"channels_last": True}}
    model = memory_toy("wide_convnet")
    config = job(sections, model=model, optimizer=EIGHT_BIT, distributed={"workers": 1})
    pool.train(config, tmp_path / "run", stop_after=2)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert_weights(run.weights(), trained(seeded(wide_convnet), toys.images(), in_order(24)), 1e-3)


@pytest.mark.cuda
def test_on_a_gpu_it_follows_adamw_through_a_resume(pool, tmp_path):
    config = job(model=toy("mlp", width=600), optimizer=EIGHT_BIT, distributed={"workers": ["cuda:0"]})
    exact = pool.train(config | {"optimizer": EIGHT_BIT | {"name": "adamw"}}, tmp_path / "exact")
    pool.train(config, tmp_path / "run", stop_after=4)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert run.series("loss") == pytest.approx(exact.series("loss"), rel=0.05, abs=0.02)

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from mpt import LossScaler, MasterWeights, Precision, keep_fp32

ROOT = Path(__file__).parents[2]


def test_the_example_trains():
    names = runpy.run_path(str(ROOT / "examples" / "own_loop_precision.py"))
    assert names["result"].unscaled_loss < 0.1
    assert names["scaler"].statistics.total_steps == 100


def test_an_update_too_small_for_fp16_accumulates_in_the_master():
    model, precision, scaler = (
        nn.Linear(1, 1, bias=False),
        Precision("fp16", "cpu"),
        LossScaler(initial_scale=8),
    )
    nn.init.ones_(model.weight)
    masters = MasterWeights(model, torch.float16)
    optimizer = torch.optim.SGD(masters.parameters(), lr=2**-12)
    seen = []
    for _ in range(6):
        with precision.forward():
            loss = -model(torch.ones(1, 1)).sum()
        scaler.minimize(loss, optimizer)
        masters.refresh()
        assert (model.weight.dtype, model.weight.grad) == (torch.float16, None)
        seen.append((model.weight.item() - 1) * 2**10)
    assert masters.parameters()[0].item() == 1 + 6 * 2**-12
    assert seen == [0, 0, 1, 1, 1, 2]  # the ties, at 0.5 and 1.5, go to the even neighbour


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_half_weights_train_like_fp32_ones_with_norms_and_fp32_modules(name):
    def train(precision):
        torch.manual_seed(0)
        norms = nn.BatchNorm1d(8), nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8)
        model = nn.Sequential(*(each for norm in norms for each in (nn.Linear(8, 8), norm)), nn.Linear(8, 1))
        keep_fp32(model, ["8"])
        masters = MasterWeights(model, precision.dtype, fp32_modules=["8"])
        optimizer, scaler = torch.optim.SGD(masters.parameters(), lr=0.02), LossScaler(initial_scale=64)
        inputs, losses = torch.randn(32, 8), []
        for _ in range(10):
            with precision.forward():
                loss = (model(inputs) - inputs[:, :1]).square().mean()
            with precision.backward():
                losses.append(scaler.minimize(loss, optimizer).unscaled_loss)
            masters.refresh()
        return losses

    assert train(Precision(name, "cpu")) == pytest.approx(train(Precision("fp32", "cpu")), rel=0.05)

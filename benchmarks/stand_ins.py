"""Models and data for the benchmarks, shared by mpt and by stock_ddp.py."""

import time

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from mpt.models.cnn import CNN
from mpt.models.mlp import MLP


class Sleeper(nn.Linear):
    """Sleeps in place of computing, so that more workers than cores can be rehearsed."""

    def __init__(self) -> None:
        super().__init__(4, 2)

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(0.001 * len(inputs))
        return super().forward(inputs)


def mlp() -> nn.Module:
    return MLP(28 * 28, 10)


def cnn() -> nn.Module:
    return CNN((1, 28, 28), 10)


def points() -> TensorDataset:
    inputs = torch.randn(65536, 4)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def images() -> TensorDataset:
    return TensorDataset(torch.rand(4096, 1, 28, 28), torch.randint(10, (4096,)))

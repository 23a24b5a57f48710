"""Models for `toys.points` that meet what a real GPU would do to them."""

import time

import torch
from torch import nn

from mpt.memory.devices import CUDA_WORKSPACE_BYTES
from mpt.memory.planner.budget import HEADROOM
from tests.support.toys import mlp

WIDTH = 520
# Bytes of a card, three quarters of it free, that holds `frozen_base` in a half type and not in fp32.
ROOM_IN_HALF = round((3 * WIDTH**2 + CUDA_WORKSPACE_BYTES) / (1 - HEADROOM) / 0.75)


def wide():
    return nn.Sequential(nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))


def frozen_base(dtype):
    model = wide()
    model[1].requires_grad_(False).to(getattr(torch, dtype))
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(8, 3, num_layers=2, dropout=0.5)

    def forward(self, inputs):
        # Its own layers, since the module would hand a tensor on "cuda" to cuDNN.
        return (inputs @ self.rnn.weight_ih_l0.T).tanh() @ self.rnn.weight_ih_l1.T


class NoEngine(nn.Module):
    """cuDNN has a workspace for `room` samples at a time."""

    def __init__(self, room):
        super().__init__()
        self.inner, self.room = mlp(), room

    def forward(self, inputs):
        if len(inputs) > self.room:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return self.inner(inputs)


class SlowWithoutTf32(nn.Conv2d):
    def __init__(self):
        super().__init__(8, 3, 1)

    def forward(self, inputs):
        time.sleep(0 if torch.backends.cudnn.allow_tf32 else 0.05)
        return super().forward(inputs[:, :, None, None]).flatten(1)

"""Models and data for the tests of memory plans."""

import torch
from torch import nn


def memory_toy(name, **args):
    return {"target": f"tests.support.memory_toys:{name}", "args": args}


def wide_convnet():
    """Its second kernel is large enough for 8-bit optimizer state."""
    layers = [nn.Conv2d(3, 24, 3, padding=1), nn.Tanh(), nn.Conv2d(24, 24, 3, padding=1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 3))


def deep(width=256, depth=12):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, 3))


class Pooling(nn.Module):
    """Stores 2 KiB for each position of a sequence, in each of 16 blocks."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 4)) for _ in range(16)
        )

    def forward(self, sequences):
        for block in self.blocks:
            sequences = sequences + block(sequences)
        return sequences.mean(1)


def one_long_sequence():
    """The first samples say nothing of the last, which takes 800 MiB without checkpointing."""
    draw = torch.Generator().manual_seed(0)
    return [(torch.randn(length, 4, generator=draw), 1) for length in (100, 100, 100, 25_000)]


class Bottomless(nn.Module):
    """Asks for more than any machine has, by an amount that only real weights give."""

    def __init__(self):
        super().__init__()
        self.inner = deep(width=16, depth=3)

    def forward(self, inputs):
        torch.empty(2**60 * bool(self.inner[0].weight.isfinite().all()), dtype=torch.uint8)
        return self.inner(inputs)

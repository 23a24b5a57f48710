"""Models and memory plans for the tests of sharding."""

import pytest
import torch
from torch import nn

from mpt.worker.memory_plan import MemoryPlan, WorkerMemory

needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding: full needs torch 2.13")


class Stack(nn.Module):
    """Blocks between tied ends. One weight is never used, one only by some samples, and one is a scalar."""

    def __init__(self, skips=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.never, self.gain, self.skips = nn.Linear(2, 1), nn.Parameter(torch.tensor(0.5)), skips

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            if not (self.skips and number == 1 and tokens[0, 0] > 5):
                hidden = block(hidden, tokens[:, :1, None] == 3).relu_()
        return self.head(hidden) * self.gain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rare, self.mix = nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, hidden, chosen):
        return self.mix(self.norm(hidden + self.rare(hidden) * chosen if chosen.any() else hidden))


def plan(model, sharding, workers=3, offload="none", owners=None, cast_model=False, **fields):
    """By default rank 0 owns two tensors in three, and the last of three ranks owns none."""
    tensors = sum(parameter.requires_grad for parameter in model.parameters())
    owners = owners or tuple(min(place % 3 // 2, workers - 1) for place in range(tensors))
    worker = WorkerMemory(memory_bytes=2**40, peak_bytes=0, cast_model=cast_model)
    return MemoryPlan(
        workers=(worker,) * workers, sharding=sharding, offload=offload, owners=owners, **fields
    )


def draw(model, folder, step):
    (folder / "outputs.txt").write_text(str(model(torch.arange(4)[None]).sum().item()))


class Awkward(nn.Module):
    """Its blocks pass something on in a way that FSDP2 cannot follow, unless that way is "returns"."""

    def __init__(self, way):
        super().__init__()
        self.way, self.embed, self.head = way, nn.Embedding(11, 7), nn.Linear(7, 11)
        self.blocks = nn.ModuleList(AwkwardBlock(way) for _ in range(3))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        skips = {"all": [hidden]}
        for block in self.blocks:
            hidden, returned = block(hidden, skips)
            skips = returned or skips
        if self.way == "penalty":
            hidden = hidden + self.blocks[0].mix.weight.sum()
        return self.head(hidden + sum(skips["all"]) + sum(block.own for block in self.blocks))


class AwkwardBlock(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.mix, self.own = way, nn.Linear(7, 7), 0

    def forward(self, hidden, skips):
        hidden = self.mix(hidden).tanh()
        if self.way in ("appends", "returns"):
            skips["all"].append(hidden)
        if self.way == "attribute":
            self.own = self.mix(hidden).mean()
        return hidden, skips if self.way == "returns" else None


class Taught(Stack):
    """It has two frozen teachers: one is a block, and one lies outside the blocks."""

    def __init__(self):
        super().__init__()
        self.teachers = nn.ModuleList([Block()]).requires_grad_(False)
        self.average = nn.Parameter(torch.zeros(11, 7), requires_grad=False)


def teaching_step(model, batch):
    with torch.no_grad():
        model.teachers[0].mix.weight.copy_(model.blocks[0].mix.weight)
        model.average.copy_(model.embed.weight)
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].flatten())

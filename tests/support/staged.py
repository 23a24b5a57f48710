"""Models, jobs and memory plans for the tests of pipeline stages and of streaming."""

import itertools
import traceback

import torch
from torch import nn

from mpt.worker.memory_plan import MemoryPlan, WorkerMemory
from tests.support import tiny_hf
from tests.support.oracle import SGD
from tests.support.pool import train_on_rank
from tests.support.sharded import Block
from tests.support.tiny_lms import tiny_lm

ROOM = {"memory_bytes": 2**40, "peak_bytes": 0}


def stages(*blocks, reverse=False, **fields):
    """A plan that gives each stage so many blocks. With `reverse`, the last rank has the first."""
    firsts = itertools.accumulate(blocks, initial=0)
    workers = (
        WorkerMemory(**ROOM, first_block=a, blocks=n, **fields) for a, n in zip(firsts, blocks, strict=False)
    )
    return MemoryPlan(workers=tuple(workers)[:: -1 if reverse else 1], sharding="pipeline")


def streaming(blocks, *streamed, recomputes=True):
    workers = (
        WorkerMemory(**ROOM, blocks=blocks, streamed_blocks=n, gradient_checkpointing=recomputes)
        for n in streamed
    )
    return MemoryPlan(workers=tuple(workers), offload="frozen")


class Chain(nn.Module):
    """Blocks between tied ends, with a weight that is never used and one that every stage holds."""

    def __init__(self, frozen=False, loud=1.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.never, self.gain, self.loud = nn.Linear(2, 1), nn.Parameter(torch.tensor(0.5)), loud
        for block in self.blocks if frozen else ():
            block.mix.weight.requires_grad = False

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, tokens[:, :1, None] == 3).relu_()
            if number == 0:
                hidden = hidden * self.loud
        return self.logits(hidden) * self.gain

    def logits(self, hidden):
        return self.head(hidden)


class FunctionalHead(Chain):
    """Its head is the embedding's weight, read without a call of any module."""

    def __init__(self):
        super().__init__()
        del self.head

    def logits(self, hidden):
        return nn.functional.linear(hidden, self.embed.weight)


class Counting(Chain):
    """Each block keeps a count of its passes in a buffer."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.register_buffer("seen", torch.zeros(()))
            block.register_forward_pre_hook(_count)


def _count(block, inputs):
    block.seen += len(inputs[0]) * block.training


class Normalized(Chain):
    """It has BatchNorm outside the blocks: before them, between two, and without weights after them."""

    def __init__(self):
        super().__init__()
        self.early, self.middle = nn.BatchNorm1d(7, affine=False), nn.BatchNorm1d(7)
        self.late = nn.BatchNorm1d(7, affine=False)

    def forward(self, tokens):
        hidden = self.early(self.embed(tokens).mT).mT
        for number, block in enumerate(self.blocks):
            hidden = block(hidden, tokens[:, :1, None] == 3)
            hidden = self.middle(hidden.mT).mT if number == 1 else hidden
        return self.logits(self.late(hidden.mT).mT)


class Conditioned(nn.Module):
    """As in a DiT, each block takes a condition through a gate that starts at zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.condition, self.head = nn.Embedding(11, 7), nn.Embedding(11, 7), nn.Linear(7, 11)
        self.blocks = nn.ModuleList(GatedBlock() for _ in range(3))

    def forward(self, tokens):
        hidden, condition = self.embed(tokens), self.condition(tokens)
        for block in self.blocks:
            hidden = block(hidden, condition)
        return self.head(hidden)


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gate = nn.Linear(7, 7), nn.Parameter(torch.zeros(7))

    def forward(self, hidden, condition):
        return self.mix(hidden).tanh() + self.gate * condition


class OverflowsLate(Chain):
    def __init__(self):
        super().__init__()
        self.blocks[1].mix.weight.data *= 1e6


def calls_twice(model, batch):
    with torch.no_grad():
        teacher = model(batch[0].flip(1))
    return (model(batch[0]) - teacher).square().mean()


def train_with_answers_failing(group, job, failing_rank):
    """Train with a worker whose rotary embedding fails once `generate` has written a few tokens."""

    def fail(module, inputs):
        if type(module).__name__.endswith("RotaryEmbedding") and group.rank == failing_rank:
            writing = any(frame.f_code.co_name == "generating" for frame, _ in traceback.walk_stack(None))
            if writing and next(calls) > 1:
                raise torch.OutOfMemoryError("no room")

    calls = itertools.count()
    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        return train_on_rank(group, job)


def lm_job(folder, architecture, model=None, records=None, settings=None, **sections):
    """Three steps of a three-block language model on text, with validation and sample answers."""
    tiny_hf.save_gpt(folder / "model")  # for its tokenizer
    sizes = {"vocab_size": 320, "num_hidden_layers": 3, **(settings or {})}
    tiny_lm(architecture, **sizes).save_pretrained(folder / "model")
    records = records or [{"text": text} for text in tiny_hf.sentences(23)]
    files = [
        tiny_hf.write_records(folder / f"{n}.jsonl", part)
        for n, part in enumerate((records[:18], records[18:]))
    ]
    return {
        "model": {"hf": str(folder / "model"), **(model or {})},
        "data": {"train": files[0], "val": files[1], "shuffle": False},
        "optimizer": SGD,
        "train": {"steps": 3, "batch_size": 6},
        "precision": {"mode": "fp32"},
        "log": {"answers": 0},
        "distributed": {"workers": 1},
    } | sections

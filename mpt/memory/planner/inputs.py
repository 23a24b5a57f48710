"""What the planner is told: the model's size, the devices, and the choices that the config leaves open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from mpt.config.sharding import Offload, Sharding
from mpt.worker.memory_plan import Role

# How a pass computes: in fp32, in a half type under autocast, or on half weights (`cast_model`).
Compute = Literal["fp32", "autocast", "cast"]

# Of one quantized weight. nf4 keeps an fp32 scale for each block of 64.
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / 64, "int8": 1.0}


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The parameters of a model, or of a part of one."""

    trainable: int = 0
    frozen: int = 0  # those that a half-precision worker stores in half
    fixed_bytes: int = 0  # what has one size in any precision: buffers, quantized weights, frozen norms

    def frozen_bytes(self, half: bool) -> int:
        return (2 if half else 4) * self.frozen + self.fixed_bytes


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    whole: Weights
    block: Weights  # the largest of the repeated blocks, which full sharding gathers one at a time
    outside_blocks: Weights  # embeddings and head, which it keeps gathered through a pass
    tensors: tuple[int, ...]  # the elements of each trainable one, in the model's order
    has_blocks: bool = True
    quantizable: int = 0  # the elements of linear layers that `model.quantize` would shrink, and has not


@dataclass(frozen=True)
class PassBytes:
    """The peak of a forward and backward pass, beyond the weights, at a few rising micro-batch sizes."""

    points: tuple[tuple[int, int], ...]  # (samples, bytes)

    def at(self, samples: float) -> int:
        """Interpolate. The true curve is convex, so between two points this errs on the high side."""
        for (few, low), (many, high) in pairwise(self.points):
            if samples <= many or many == self.points[-1][0]:
                return low + round(max(0, high - low) * max(0, samples - few) / (many - few))
        size, peak = self.points[0]
        return round(peak * max(samples, size) / size)


@dataclass(frozen=True, kw_only=True)
class TokenLengths:
    """Of the samples, where passes are cut by their tokens. Sizes of passes count the longest sample."""

    longest: int
    mean: float
    per_pass: int | None = None  # as the user set it


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A training job, as far as memory goes. Each tuple lists what is allowed, preferred first."""

    model: ModelSize
    pass_bytes: Callable[[Compute, bool], PassBytes]  # by how it computes, and whether it checkpoints
    batch_size: int
    min_micro_batch_size: int = 1
    lengths: TokenLengths | None = None
    state_bytes: float = 8  # of optimizer state, for each trainable parameter
    ema: bool = False
    local_sgd: bool = False  # el-che, which keeps further copies of the weights to average them
    all_bf16: bool = False  # every worker is sure to train in it, so that frozen shards can be gathered so
    modes: tuple[tuple[Sharding, Offload], ...] = (("none", "none"),)
    gradient_checkpointing: tuple[bool, ...] = (False, True)
    cast_model: tuple[bool, ...] = (False, True)


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    memory_bytes: int
    overhead_bytes: int = 0  # taken before any tensor: the libraries on a CPU, the context on a GPU
    built_bytes: int = 0  # of the whole model, which a CPU worker holds until it has kept its part
    is_cpu: bool = False
    half: bool = False  # it computes in bf16 or fp16
    speed: float = 1.0  # relative to the others, as far as is known before anything is timed
    micro_batch_size: int | None = None  # as the user set it
    optional: bool = False  # it may be left out
    host: str = ""
    keeps_run: bool = False  # it must train only because its host, node 0, keeps the run folder
    host_memory_bytes: int = 0  # what its host has free for offloaded state
    shared_by: int = 1  # how many CPU workers share one copy of the weights and optimizer state
    failed: Role | None = None  # the role in which it last ran out of memory

    @property
    def can_build(self) -> bool:
        return self.overhead_bytes + self.built_bytes <= self.memory_bytes


def requiring_first_host(devices: Sequence[Device]) -> list[Device]:
    """The first host keeps the run folder, so its largest card must take part. Any other host may leave."""
    own = [device for device in devices if device.host == devices[0].host]
    largest = max(own, key=lambda device: device.memory_bytes)
    needed = len(own) < len(devices) and all(device.optional for device in own)
    return [replace(d, optional=False, keeps_run=True) if needed and d is largest else d for d in devices]

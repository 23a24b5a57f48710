"""What the planner is told: the model's size, the devices, and the choices that the config leaves open."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal

from mpt.config.sharding import Mode
from mpt.worker.memory_plan import Role, streamed_indices

# How a pass computes: in fp32, in a half type under autocast, or on half weights (`cast_model`).
Compute = Literal["fp32", "autocast", "cast"]

# Of one quantized weight. nf4 keeps an fp32 scale for each block of 64.
QUANTIZED_BYTES = {"nf4": 0.5 + 4 / 64, "int8": 1.0}

PCIE_3_X4 = 3e9  # bytes a second


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The parameters of a model, or of a part of one."""

    trainable: int = 0
    frozen: int = 0  # those that a half-precision worker stores in half
    fixed_bytes: int = 0  # what has one size in any precision: buffers, quantized weights, frozen norms
    quantizable: int = 0  # of the trainable and frozen ones, those that `model.quantize` would shrink

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __sub__(self, other: "Weights") -> "Weights":
        return Weights(**{name: count - getattr(other, name) for name, count in vars(self).items()})

    def frozen_bytes(self, half: bool) -> int:
        return (2 if half else 4) * self.frozen + self.fixed_bytes


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    whole: Weights
    blocks: tuple[Weights, ...]  # the outermost repeated blocks, in order
    outside_blocks: Weights  # such as the embeddings and the head
    before: Weights  # of those, what a pipeline's first stage holds,
    after: Weights  # and what its last stage holds. A tied embedding is in both
    tensors: tuple[int, ...]  # the elements of each trainable one, in the model's order
    largest_quantizable: int = 0  # the elements of the largest weight that `model.quantize` takes
    quantized: bool = False
    idle_blocks: tuple[int, int] = (0, 0)  # at the start and the end, that never run, as a vision tower's

    @cached_property
    def largest_block(self) -> Weights:
        return max(
            self.blocks, key=lambda each: 8 * each.trainable + each.frozen_bytes(False), default=Weights()
        )

    @property
    def tied(self) -> Weights:
        return self.before + self.after - self.outside_blocks

    def run_by(self, role: Role) -> Weights:
        """Return the weights that a worker computes with."""
        end = role.first_block + role.blocks
        if role.sharding != "pipeline" or role.blocks == len(self.blocks):
            return self.whole
        own = self._running_sums[end] - self._running_sums[role.first_block]
        if role.first_block == 0:
            return own + self.before
        return own + self.after if end == len(self.blocks) else own

    def streamed_bytes(self, streamed: int, half: bool) -> int:
        return self._streamed[half][streamed] if streamed else 0

    def slot_bytes(self, slots: int, half: bool) -> int:
        return slots * max(self._frozen[half], default=0)

    @cached_property
    def _running_sums(self) -> list[Weights]:
        return list(accumulate(self.blocks, initial=Weights()))

    @cached_property
    def _frozen(self) -> list[list[int]]:
        return [[block.frozen_bytes(half) for block in self.blocks] for half in (False, True)]

    @cached_property
    def _streamed(self) -> list[list[int]]:
        choices = [streamed_indices(len(self.blocks), count) for count in range(len(self.blocks) + 1)]
        return [[sum(sizes[index] for index in chosen) for chosen in choices] for sizes in self._frozen]


@dataclass(frozen=True)
class PassBytes:
    """A size that grows with the micro-batch, known at a few rising micro-batch sizes."""

    points: tuple[tuple[int, int], ...] = ((1, 0),)  # (samples, bytes)

    def at(self, samples: float) -> int:
        """Interpolate. The true curve is convex, so between two points this errs on the high side."""
        for (few, low), (many, high) in pairwise(self.points):
            if samples <= many or many == self.points[-1][0]:
                return low + round(max(0, high - low) * max(0, samples - few) / (many - few))
        size, peak = self.points[0]
        return round(peak * max(samples, size) / size)


@dataclass(frozen=True)
class Part:
    """What one part of the model adds to a pass: a block, or all that runs before or after the blocks."""

    flops: float = 0  # for one sample, forward and backward
    kept: PassBytes = PassBytes()  # from its forward pass until its backward pass
    passing: PassBytes = PassBytes()  # on top of that, while it runs


@dataclass(frozen=True)
class PassCost:
    """What a forward and a backward pass take, beyond the weights."""

    peak: PassBytes
    parts: tuple[Part, ...]  # before the blocks, each block, and after them
    boundary: PassBytes = PassBytes()  # the largest tensor that goes from one block to the next
    _sizes: dict[float, tuple[list[int], list[int]]] = field(default_factory=dict, init=False, compare=False)

    def flops(self, role: Role) -> float:
        """Return the arithmetic that a worker does for one sample."""
        own = self._parts_of(role)
        return self._running_flops[own.stop] - self._running_flops[own.start]

    def stage_bytes(self, role: Role, samples: float, in_flight: int) -> int:
        """Return the peak of a pipeline stage that keeps the activations of `in_flight` passes."""
        if samples not in self._sizes:
            sums = list(accumulate((part.kept.at(samples) for part in self.parts), initial=0))
            self._sizes[samples] = sums, [part.passing.at(samples) for part in self.parts]
        (sums, passing), own = self._sizes[samples], self._parts_of(role)
        kept = sums[own.stop] - sums[own.start] + self.boundary.at(samples)
        blocks = slice(max(own.start, 1), min(own.stop, len(passing) - 1))
        # The head's activations are freed before the blocks' backward pass, and all before the embedding's.
        peaks = (
            passing[0] if own.start == 0 else 0,
            kept - (sums[own.stop] - sums[blocks.stop]) + max(passing[blocks], default=0),
            kept + passing[-1] if own.stop == len(passing) else 0,
        )
        return (in_flight - 1) * kept + max(peaks)

    def _parts_of(self, role: Role) -> range:
        if role.sharding != "pipeline":
            return range(len(self.parts))
        stop = role.first_block + role.blocks + 1
        return range(role.first_block and role.first_block + 1, stop + (stop == len(self.parts) - 1))

    @cached_property
    def _running_flops(self) -> list[float]:
        return list(accumulate((part.flops for part in self.parts), initial=0.0))


@dataclass(frozen=True, kw_only=True)
class TokenLengths:
    """Of the samples, where passes are cut by their tokens. Sizes of passes count the longest sample."""

    longest: int
    mean: float
    per_pass: int | None = None  # as the user set it


@dataclass(frozen=True)
class Obstacle:
    """Something that a job does, and that some modes would get wrong."""

    reason: str  # a clause, such as "a pass writes to teacher.bias"
    modes: tuple[Mode, ...]  # that `auto` does without
    refused: tuple[Mode, ...] = ()  # of those, the ones that the user cannot have by naming them either


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A training job, as far as memory and time go. Each tuple lists what is allowed, preferred first."""

    model: ModelSize
    pass_cost: Callable[[Compute, bool], PassCost]  # by how it computes, and whether it checkpoints
    batch_size: int
    min_micro_batch_size: int = 1
    lengths: TokenLengths | None = None
    samples_interact: bool = False  # the result may depend on which samples share a pass, as with BatchNorm
    state_bytes: float = 8  # of optimizer state, for each trainable parameter
    ema: bool = False
    local_sgd: bool = False  # el-che, which keeps further copies of the weights to average them
    syncs_rarely: bool = False  # el-che, which lengthens its window until the link hardly counts
    equal_shares: bool = False  # ddp
    shared_memory: bool = False  # the CPU workers of one host may sum their gradients in it
    all_bf16: bool = False  # every worker is sure to train in it, so that frozen shards can be gathered so
    link_speed: float = PCIE_3_X4  # bytes a second between two workers, both ways together
    modes: tuple[Mode, ...] = (("none", "none"),)
    obstacles: tuple[Obstacle, ...] = ()  # why some modes that the config allows are not among those
    gradient_checkpointing: tuple[bool, ...] = (False, True)
    cast_model: tuple[bool, ...] = (False, True)

    def as_longest(self, samples: float) -> float:
        """Return how many of the longest samples hold the tokens of this many usual ones."""
        return samples * self.lengths.mean / self.lengths.longest if self.lengths else samples

    def passes(self, samples: float, pass_size: float) -> int:
        return max(1, math.ceil(round(self.as_longest(samples) / pass_size, 6)))

    def without_obstacles(self, modes: Iterable[Mode]) -> tuple[Mode, ...]:
        return tuple(mode for mode in modes if not any(mode in each.modes for each in self.obstacles))


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What a device does in a second. The defaults stand for a card that is not here: about an RTX 3070."""

    flops: float = 30e12  # in matrix products
    memory: float = 400e9  # bytes read or written in its own memory
    upload: float = PCIE_3_X4  # bytes copied between its host and itself
    host: float = 20e9  # bytes read or written in its host's memory


@dataclass(frozen=True, kw_only=True)
class PlannedDevice:
    """One worker's device, as the planner sees it."""

    name: str
    memory_bytes: int
    overhead_bytes: int = 0  # taken before any tensor: the libraries on a CPU, the context on a GPU
    built_bytes: int = 0  # of the whole model, which a CPU worker holds until it has kept its part
    is_cpu: bool = False
    half: bool = False  # it computes in bf16 or fp16
    speeds: Speeds = Speeds()
    fragments: bool = False  # its allocator cannot join freed pieces, so passes of varying shape waste more
    can_stream: bool = True  # a CPU worker can only if it loads its frozen weights from mapped files
    micro_batch_size: int | None = None  # as the user set it
    blocks: int | None = None  # of its pipeline stage, as the user set them
    least_streamed: int = 0  # blocks, as the user set them
    optional: bool = False  # it may be left out
    host: str = ""
    keeps_run: bool = False  # it must train only because its host, node 0, keeps the run folder
    host_memory_bytes: int = 0  # what its host has free for offloaded state
    shared_by: int = 1  # how many CPU workers share one copy of the weights and optimizer state
    failed: Role | None = None  # the role in which it last ran out of memory

    @property
    def can_build(self) -> bool:
        return self.overhead_bytes + self.built_bytes <= self.memory_bytes


def requiring_first_host(devices: Sequence[PlannedDevice]) -> list[PlannedDevice]:
    """Make the first host's largest card take part, since that host keeps the run folder."""
    own = [device for device in devices if device.host == devices[0].host]
    largest = max(own, key=lambda device: device.memory_bytes)
    needed = len(own) < len(devices) and all(device.optional for device in own)
    return [replace(d, optional=False, keeps_run=True) if needed and d is largest else d for d in devices]

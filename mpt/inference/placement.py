"""Placing a model for forward passes: whole on one device, divided among several cards, or streamed.

The device with the most room is the main one. It holds all that lies outside the model's repeated blocks, and
the first blocks. Other cards of the same process hold the last blocks, so a KV cache works as usual. The main
device streams the blocks that no card has room for.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mpt.config import Config
from mpt.devices.local import device_for
from mpt.memory.data_flow import Behaviour
from mpt.memory.model_size import measure_size
from mpt.memory.planner.budget import HEADROOM
from mpt.memory.planner.estimate import CPU_QUANTIZED_BYTES, CPU_QUANTIZING_BYTES, FP32, QUANTIZING_BYTES
from mpt.memory.planner.inputs import ModelSize, Weights
from mpt.models.mapped import is_mapped, unmap_read_pages
from mpt.models.quantize import quantize_layers
from mpt.models.streaming import BlockStreamer, blocks_of, move_to_host, own_tensors, weight_tensors
from mpt.precision.emulation import widen
from mpt.precision.mode import Precision
from mpt.precision.modules import keep_fp32
from mpt.precision.placement import FrozenWeights, widen_buffers
from mpt.runs.units import plural
from mpt.tasks.task import Task
from mpt.worker.memory_plan import slot_count, streamed_indices

PASS_SHARE = 0.06  # of a device's room, the least that is kept for a pass
CPU_FIRST_PASS_BYTES = 96 * 2**20  # the code that a first pass imports, and the check of the fast path
WIDEST_COPIES = 4  # of a block's widest activation, that a forward pass holds at one time


@dataclass(frozen=True)
class Room:
    """What a device has for a model's weights and passes."""

    precision: Precision
    free_bytes: int
    is_capped_cpu: bool = False

    @property
    def is_host(self) -> bool:
        return device_for(self.precision.device).is_host

    def bytes_of(self, weights: Weights) -> int:
        return weights.frozen_bytes(self.precision.name != "fp32") + FP32 * weights.trainable


@dataclass(frozen=True)
class Needs:
    """What a model takes to run on one sample of the greatest length."""

    size: ModelSize
    activation_bytes: int = 0  # while a block runs
    cache_bytes: int = 0  # of one block's keys and values
    logits: int = 0
    divisible: bool = True  # no block shares a weight with another module

    @classmethod
    def of(cls, config: Config, model: Any, task: Task) -> "Needs":
        blocks, tokens = blocks_of(model), task.max_length or 0
        width = max((max(p.shape[-2:]) for b in blocks for p in b.parameters() if p.ndim > 1), default=0)
        keys = words = 0
        if task.pretrained and task.generates:
            text = model.config.get_text_config()
            heads, hidden = getattr(text, "num_attention_heads", 1), getattr(text, "hidden_size", 0)
            head_width = getattr(text, "head_dim", None) or hidden // heads
            keys, words = (getattr(text, "num_key_value_heads", None) or heads) * head_width, text.vocab_size
        owned = own_tensors(model, blocks, frozen=False)
        return cls(
            measure_size(config, model, Behaviour()),
            activation_bytes=WIDEST_COPIES * FP32 * tokens * width,
            cache_bytes=2 * FP32 * tokens * keys,
            logits=tokens * words,
            divisible=all(len(own) == len(weight_tensors(block)) for block, own in owned.items()),
        )

    def slot_bytes(self, room: Room) -> int:
        """Return the room that streaming takes. A CPU holds a block's file, and any converted copy of it."""
        largest = self.size.largest_block
        own = room.bytes_of(largest)
        return slot_count(room.is_host) * own + (self.file_bytes if room.is_host else 0)

    @property
    def file_bytes(self) -> int:
        """The most that one block takes in its files."""
        largest = self.size.largest_block
        return largest.frozen_bytes(False) + FP32 * largest.trainable

    def weight_bytes(self, room: Room, blocks: range, streamed: int = 0) -> int:
        """Return what the weights take on a device. The one with the first blocks has the rest too."""
        away = set(streamed_indices(len(blocks), streamed))
        held = sum(room.bytes_of(self.size.blocks[index]) for index in blocks if index not in away)
        outside = room.bytes_of(self.size.outside_blocks) if blocks.start == 0 else 0
        return held + outside + (self.slot_bytes(room) if streamed else 0)

    def fits(self, room: Room, blocks: range, streamed: int = 0) -> bool:
        passing = self.activation_bytes + self.cache_bytes * len(blocks)
        if blocks.start == 0:
            passing += 2 * FP32 * min(self.logits, device_for(room.precision.device).logits_block)
        if self.size.quantized:
            matrix = self.size.largest_quantizable
            quantizing = (CPU_QUANTIZING_BYTES if room.is_host else QUANTIZING_BYTES) * matrix
            passing = max(quantizing, passing + FP32 * matrix)  # a weight is widened to compute
            passing += CPU_QUANTIZED_BYTES * room.is_host
        passing += CPU_FIRST_PASS_BYTES * room.is_capped_cpu
        spare = room.free_bytes * (1 - HEADROOM) - max(passing, room.free_bytes * PASS_SHARE)
        return self.weight_bytes(room, blocks, streamed) <= spare

    def least_bytes(self, room: Room) -> int:
        """Return what the weights take on a device that runs the model alone, and streams all it can."""
        blocks = range(len(self.size.blocks))
        return min(self.weight_bytes(room, blocks, count) for count in (0, len(blocks)))


@dataclass(frozen=True)
class Placement:
    """Which device runs which blocks."""

    main: Room
    blocks: int  # the first ones, which the main device runs
    streamed: int = 0  # of those
    others: tuple[tuple[Room, range], ...] = ()
    fits: bool = True  # with room to spare for the longest sample

    def describe(self) -> str:
        """Return a sentence for the user, which is empty if the model is whole on one device."""
        device, said = self.main.precision.device, []
        if self.others:
            parts = [f"{len(run)} on {room.precision.device}" for room, run in self.others]
            said.append(f"The model's blocks are divided: {self.blocks} on {device}, {', '.join(parts)}.")
        if self.streamed:
            source = "files" if self.main.is_host else "host memory"
            said.append(
                f"{device} has no room for {self.streamed} of its {plural(self.blocks, 'block')}, "
                f"and streams them from {source} in every pass."
            )
        return " ".join(said)


def plan_placement(needs: Needs, rooms: Sequence[Room]) -> Placement:
    """Return the placement that streams the fewest blocks, on as few of these devices as that takes."""
    main, *spare = sorted(rooms, key=lambda room: -room.free_bytes)
    end, others = len(needs.size.blocks), list[tuple[Room, range]]()
    for room in spare if needs.divisible else ():
        start = end
        while start > 1 and not needs.fits(main, range(start)) and needs.fits(room, range(start - 1, end)):
            start -= 1
        if start < end:
            others.insert(0, (room, range(start, end)))
        end = start
    for streamed in range(end + 1):
        if needs.fits(main, range(end), streamed):
            return Placement(main, end, streamed, tuple(others))
    leanest = min((0, end), key=lambda streamed: needs.weight_bytes(main, range(end), streamed))
    return Placement(main, end, leanest, tuple(others), fits=False)


def place_model(model: nn.Module, placement: Placement, fp32_modules: Sequence[str]) -> None:
    """Quantize a model that is on the host, and put it where `placement` says, one tensor at a time."""
    main, blocks = placement.main, blocks_of(model)
    device, streamed = main.precision.device, []
    for index in streamed_indices(placement.blocks, placement.streamed):
        quantize_layers(blocks[index], device)
        move_to_host(blocks[index], main.is_host)
        streamed.append(blocks[index])
    for room, run in placement.others:
        for index in run:
            quantize_layers(blocks[index], room.precision.device)
    quantize_layers(model, device)
    keep_fp32(model, fp32_modules)
    widen_buffers(model)

    first = next(model.parameters())  # it stays, since code asks it for the model's device
    visitors = {
        block: [each for each in own if each is not first]
        for block, own in own_tensors(model, streamed, frozen=False).items()
    }
    streamer = BlockStreamer(model, visitors, device, fp32_modules, main.is_capped_cpu)
    left = {*model.parameters(), *model.buffers()} - streamer.tensors
    unmoved = getattr(model, "_skip_keys_device_placement", None) or ()
    for room, run in placement.others:
        own = {each for index in run for each in (*blocks[index].parameters(), *blocks[index].buffers())}
        _settle(model, own, room.precision, fp32_modules)
        left -= own
        for block in (blocks[index] for index in run):
            away = functools.partial(_run_away, block.forward, room.precision, main.precision, unmoved)
            block.forward = functools.update_wrapper(away, block.forward)
    _settle(model, left, main.precision, fp32_modules)
    streamer.pin(main.precision.dtype)
    if main.is_capped_cpu:  # a mapped weight would join the resident size unseen, during the first pass
        unmap_read_pages(model.parameters())
        for tensor in filter(is_mapped, left):
            tensor.data = tensor.data.clone()


def _settle(model: nn.Module, own: set[Tensor], precision: Precision, fp32_modules: Sequence[str]) -> None:
    """Put these of a model's tensors on a device, in the types that training holds them in."""
    for tensor in (each for each in own if each.requires_grad):
        tensor.data = tensor.data.to(precision.device).float()
    elsewhere = {*model.parameters(), *model.buffers()} - own
    FrozenWeights(model, precision.device, fp32_modules, elsewhere).settle(precision.name)


def _run_away(
    forward: Callable[..., Any],
    own: Precision,
    main: Precision,
    unmoved: Collection[str],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a block on its own card and in its own precision, and bring its output back to the main one."""
    kwargs = {name: value if name in unmoved else _sent(value, own) for name, value in kwargs.items()}
    with device_for(own.device).as_current(), torch.autocast(own.device.type, enabled=False), own.forward():
        output = forward(*_sent(args, own), **kwargs)
    return _sent(output, main)


def _sent(value: Any, to: Precision) -> Any:
    """Return `value` with its tensors on a device. Those of another half type may be past its range."""

    def send(tensor: Tensor) -> Tensor:
        moved = tensor if tensor.is_cpu else tensor.to(to.device)
        return moved if moved.dtype == to.dtype else widen(moved)

    return tree_map_only(Tensor, send, value)

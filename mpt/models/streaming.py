"""Streaming a model's blocks: their weights stay on the host, and visit the device while a block runs.

Autograd keeps views of the weights that a block computed with. So a visit's tensors are never replaced: as
in FSDP, their storages are emptied when the room is needed, and filled again for the backward pass. Nothing
travels back, so it suits weights that are frozen, or whose gradients are not wanted. On a device with
streams, the next block is uploaded while one runs.
"""

import contextlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mpt.devices.local import DTYPES, Device, device_for
from mpt.models.mapped import is_mapped, release_pages, spilled
from mpt.precision.modules import fp32_parameters, outermost, repeated_blocks
from mpt.precision.placement import FrozenWeights
from mpt.precision.replay import mark_streamed
from mpt.worker.memory_plan import slot_count

_PINNED_SLAB_BYTES = 2**30


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that stages and streaming count, in the model's order."""
    return outermost(repeated_blocks(model))


def weight_tensors(module: nn.Module) -> list[Tensor]:
    """Return a module's parameters, with the scales and aliases that bitsandbytes keeps beside them."""
    found: list[Any] = []
    for parameter in module.parameters():
        state = getattr(parameter, "quant_state", None)
        found += [parameter, getattr(state, "absmax", None), getattr(parameter, "CB", None)]
    return [each for each in found if isinstance(each, Tensor)]


class _Visit:
    """One block's weights on the device, for one forward pass and its backward pass."""

    def __init__(self, tensors: list[Tensor], dtypes: list[torch.dtype], device: Device) -> None:
        self._tensors, self._device = tensors, device
        self._homes = [tensor.data for tensor in tensors]
        # int8 keeps one storage under two names.
        self._copies = {
            home.data_ptr(): (home, torch.empty_like(home, dtype=dtype, device=device.torch_device))
            for home, dtype in {
                h.data_ptr(): (h, d) for h, d in zip(self._homes, dtypes, strict=True)
            }.values()
            if (home.device, home.dtype) != (device.torch_device, dtype) and home.numel()
        }
        self._arrived: Any = None
        self.previous: _Visit | None = None  # in the forward pass, and so the next in the backward pass

    def fill(self, stream: Any) -> None:
        """Start copying the weights. The memory is the current stream's, so the copy waits for its users."""
        for _, copy in self._copies.values():
            if not copy.untyped_storage().nbytes():
                copy.untyped_storage().resize_(copy.nbytes)
        if stream is not None:
            stream.wait_stream(self._device.current_stream())
        with self._device.using_stream(stream):
            for home, copy in self._copies.values():
                copy.copy_(home, non_blocking=True)
            self._arrived = None if stream is None else self._device.record_event()

    def enter(self) -> None:
        """Have the block's tensors stand for the copies."""
        self._wait()
        for tensor, home in zip(self._tensors, self._homes, strict=True):
            tensor.data = self._copies.get(home.data_ptr(), (home, home))[1]

    def leave(self) -> None:
        for tensor, home in zip(self._tensors, self._homes, strict=True):
            tensor.grad, tensor.data = None, home

    def holds(self, tensor: Tensor) -> bool:
        """Return whether a tensor is a view of one of the copies."""
        place = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
        return any(copy.untyped_storage().data_ptr() == place for _, copy in self._copies.values())

    def empty(self, releases_files: bool) -> None:
        self._wait()
        for _, copy in self._copies.values():
            copy.untyped_storage().resize_(0)
        if releases_files:
            release_pages(self._homes)

    def _wait(self) -> None:
        if self._arrived is not None:
            self._device.current_stream().wait_event(self._arrived)
            self._arrived = None


class BlockStreamer:
    """Streams `tensors`, which lie on the host, through the hooks of the blocks that hold them.

    A frozen weight visits in the type that autocast computes in. With `releases_files`, the pages of mapped
    files are given back after each visit, which keeps a CPU worker under its cap.
    """

    def __init__(
        self,
        model: nn.Module,
        tensors: dict[nn.Module, list[Tensor]],
        device: torch.device,
        fp32_modules: Sequence[str],
        releases_files: bool,
    ) -> None:
        self.tensors = {tensor for own in tensors.values() for tensor in own}
        self._blocks, self._own = list(tensors), list(tensors.values())
        self._device, self._releases_files = device_for(device), releases_files
        self._stream = self._device.new_stream()
        kept = fp32_parameters(model, fp32_modules)
        self._halved = {p for n, p in model.named_parameters() if n not in kept and not p.requires_grad}
        self._filled: deque[_Visit] = deque()  # the least recently used first
        self._entered: _Visit | None = None
        self._last: _Visit | None = None
        self._coming: dict[tuple[int, torch.dtype], _Visit] = {}
        self._in_backward = False
        self._running: list[contextlib.ExitStack] = []
        self._hooks = contextlib.ExitStack()
        for number, block in enumerate(self._blocks):
            before = block.register_forward_pre_hook(partial(self._before, number), prepend=True)
            self._hooks.enter_context(before)
            self._hooks.enter_context(block.register_forward_hook(self._after, always_call=True))
        for tensor in self.tensors:
            self._hooks.enter_context(mark_streamed(tensor))

    def pin(self, half: torch.dtype) -> None:
        """Hold the weights in the type that they visit in, in memory that the device can read by itself."""
        if self._stream is None:
            return
        groups = _by_storage(tensor for own in self._own for tensor in own)
        dtypes = [self._dtype(alike[0], half) for alike in groups]
        sizes = [
            -(-alike[0].numel() * dtype.itemsize // 512) * 512
            for alike, dtype in zip(groups, dtypes, strict=True)
        ]
        room = torch.empty(0, dtype=torch.uint8)
        for number, (alike, dtype, size) in enumerate(zip(groups, dtypes, sizes, strict=True)):
            if len(room) < size:  # torch rounds each pinned tensor up to a power of two, so many share one
                wanted = max(size, min(sum(sizes[number:]), _PINNED_SLAB_BYTES))
                room = torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8).pin_memory()
            home, room = room[:size].view(dtype)[: alike[0].numel()].view(alike[0].shape), room[size:]
            home.copy_(alike[0].data)
            release_pages(alike[:1])
            for tensor in alike:
                tensor.data = home

    def close(self) -> None:
        self._enter(None)
        while self._filled:
            self._filled.pop().empty(self._releases_files)
        self._hooks.close()

    def _before(self, number: int, *_: Any) -> None:
        self._running.append(saving := contextlib.ExitStack())
        if self._in_backward and torch._C._current_graph_task_id() >= 0:
            return  # the block is being recomputed, and its visit has been entered
        self._in_backward, kind = False, self._device.torch_device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        self._enter(None)
        visit = self._coming.get((number, dtype)) or self._visit(number, dtype)
        visit.previous, self._last = self._last if number else None, visit
        self._enter(visit)
        self._coming = {}
        if self._stream is not None and number + 1 < len(self._blocks):
            self._coming[number + 1, dtype] = self._fill(self._visit(number + 1, dtype))
        if torch.is_grad_enabled():
            unpack = partial(self._for_backward, visit)
            saving.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack))

    def _after(self, _: nn.Module, __: Any, output: Any) -> Any:
        self._running.pop().close()
        if self._in_backward or (visit := self._entered) is None:
            return None
        if any(isinstance(each, Tensor) and visit.holds(each) for each in tree_leaves(output)):
            output = tree_map_only(Tensor, Tensor.clone, output)
        self._enter(None)
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(partial(self._for_backward, visit))
        return output

    def _for_backward(self, visit: _Visit, tensor: Tensor) -> Tensor:
        """Bring a visit back when its block's output gets a gradient, or something it saved is read."""
        if visit is not self._entered:
            if not self._in_backward and torch._C._current_graph_task_id() >= 0:
                self._in_backward = True
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
            self._enter(visit)
            if self._stream is not None and visit.previous:
                self._fill(visit.previous)
        return tensor

    def _end_backward(self) -> None:
        self._in_backward = False
        self._enter(None)

    def _visit(self, number: int, half: torch.dtype) -> _Visit:
        self._make_room()
        own = self._own[number]
        return _Visit(own, [self._dtype(each, half) for each in own], self._device)

    def _dtype(self, tensor: Tensor, half: torch.dtype) -> torch.dtype:
        if tensor.dtype not in DTYPES.values():
            return tensor.dtype
        return half if tensor in self._halved else torch.float32

    def _enter(self, visit: _Visit | None) -> None:
        if self._entered:
            self._entered.leave()
        self._entered = None
        if visit:
            self._fill(visit).enter()
            self._entered = visit

    def _fill(self, visit: _Visit) -> _Visit:
        if visit in self._filled:
            self._filled.remove(visit)
        else:
            self._make_room()
            visit.fill(self._stream)
        self._filled.append(visit)
        return visit

    def _make_room(self) -> None:
        while len(self._filled) >= slot_count(self._stream is None):
            self._filled.popleft().empty(self._releases_files)


def own_tensors(model: nn.Module, blocks: Iterable[nn.Module], frozen: bool) -> dict[nn.Module, list[Tensor]]:
    """Return each block's weights, or its `frozen` ones, less those that it shares with other modules."""
    uses = Counter[Tensor](p for _, p in model.named_parameters(remove_duplicate=False))
    found = {}
    for block in blocks:
        own = Counter[Tensor](p for _, p in block.named_parameters(remove_duplicate=False))
        tensors = (each for each in weight_tensors(block) if own[each] == uses[each])
        found[block] = [each for each in tensors if not (frozen and each.requires_grad)]
    return found


@contextlib.contextmanager
def visiting(
    model: nn.Module, device: torch.device, fp32_modules: Sequence[str], by_block: bool, releases_files: bool
) -> Iterator[FrozenWeights]:
    """Let a model on the host run passes on `device`, and then put back the tensors that it had.

    It yields the frozen weights that are not streamed, to be placed. No gradient is kept, for lack of room.
    """
    loaded = {parameter: parameter.data for parameter in model.parameters()}
    streamed = own_tensors(model, blocks_of(model) if by_block else [], frozen=False)
    latest: list[Tensor] = []

    def drop_the_one_before(parameter: Tensor) -> None:  # other hooks may still want this one
        for earlier in (each for each in latest if each is not parameter):
            earlier.grad = None
        latest[:] = [parameter]

    with contextlib.ExitStack() as undo:
        for parameter, data in loaded.items():
            undo.callback(setattr, parameter, "data", data)
        streamer = BlockStreamer(model, streamed, device, fp32_modules, releases_files)
        undo.callback(streamer.close)
        for parameter in (each for each in loaded if each.requires_grad):
            if parameter not in streamer.tensors:
                parameter.data = parameter.data.to(device).float()
            undo.enter_context(parameter.register_post_accumulate_grad_hook(drop_the_one_before))
        yield FrozenWeights(model, device, fp32_modules, streamer.tensors)


def move_to_host(block: nn.Module, in_files: bool) -> None:
    """Keep a block's frozen weights on the host, and with `in_files` out of its memory too."""
    for alike in _by_storage(each for each in weight_tensors(block) if not each.requires_grad):
        home = alike[0].data.cpu()
        if in_files and not is_mapped(home) and home.is_contiguous() and home.numel():
            home = spilled(home)
        for tensor in alike:
            tensor.data = home


def move_to_device(model: nn.Module, device: torch.device, held: Collection[Tensor]) -> None:
    """Bring the quantized ones among these weights to the device for good, with their scales."""
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if any(each in held and not each.is_floating_point() for each in own):
            for alike in _by_storage(each for each in weight_tensors(module) if not each.requires_grad):
                moved = alike[0].data.to(device)
                for tensor in alike:
                    tensor.data = moved


def stream_frozen(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    device: torch.device,
    precision: str,
    fp32_modules: Sequence[str],
    releases_files: bool,
) -> BlockStreamer:
    """Stream the frozen weights of these blocks from now on, and put all other weights on the device."""
    streamer = BlockStreamer(model, own_tensors(model, blocks, True), device, fp32_modules, releases_files)
    move_to_device(model, device, set(model.parameters()) - streamer.tensors)
    FrozenWeights(model, device, fp32_modules, streamer.tensors).settle(precision)
    streamer.pin(DTYPES[precision])
    return streamer


def _by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    alike: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault(tensor.data_ptr(), []).append(tensor)
    return list(alike.values())

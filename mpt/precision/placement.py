"""Putting a model's weights on their device and in their type, one tensor at a time."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import nn

from mpt.devices.local import DTYPES
from mpt.precision.emulation import HALVES, widen
from mpt.precision.modules import fp32_parameters, repeated_blocks


def place_trainable(model: nn.Module, device: torch.device) -> None:
    """Move the trainable weights and make them fp32, as their masters will be. Half buffers become fp32."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(device).float()
    widen_buffers(model)


def widen_buffers(model: nn.Module) -> None:
    for buffer in model.buffers():
        if buffer.dtype in HALVES:
            buffer.data = buffer.data.float()


@contextlib.contextmanager
def placed_in_fp32(model: nn.Module, device: torch.device, by_block: bool) -> Iterator[None]:
    """Let a model run forward passes on `device` in fp32, and then put back the tensors that it had.

    With `by_block`, each repeated block is on the device only while it runs.
    """
    blocks = repeated_blocks(model) if by_block else []
    inside = {module for block in blocks for module in block.modules()}
    staying = {p for m in model.modules() if m not in inside for p in m.parameters(recurse=False)}
    loaded = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}

    def place(tensors: Iterable[torch.Tensor], *_: object) -> None:
        for tensor in tensors:
            tensor.data = widen(loaded[tensor].to(device))

    def put_back(tensors: Iterable[torch.Tensor], *_: object) -> None:
        for tensor in tensors:
            tensor.data = loaded[tensor]

    with contextlib.ExitStack() as undo:
        undo.callback(put_back, loaded)
        place((*staying, *model.buffers()))
        for block in blocks:
            own = set(block.parameters()) - staying
            undo.enter_context(block.register_forward_pre_hook(partial(place, own)))
            undo.enter_context(block.register_forward_hook(partial(put_back, own)))
        yield


def frozen_bytes(model: nn.Module, precision: str, fp32_modules: Sequence[str]) -> int:
    """What the frozen weights take once they are placed in this precision."""
    kept = fp32_parameters(model, fp32_modules)
    return sum(
        p.numel() * (_dtype(precision, name in kept) if p.dtype in DTYPES.values() else p.dtype).itemsize
        for name, p in model.named_parameters()
        if not p.requires_grad
    )


def stored_precision(model: nn.Module) -> str | None:
    """Return the precision in which the base was loaded, where most of the model is frozen."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    counts = {name: sum(p.numel() for p in frozen if p.dtype == dtype) for name, dtype in DTYPES.items()}
    total = sum(parameter.numel() for parameter in model.parameters())
    return next((name for name, count in counts.items() if 2 * count > total), None)


class FrozenWeights:
    """A model's frozen floating-point weights, which a worker holds in its own precision.

    Until `settle`, it keeps the tensors as they were loaded, so that trying a precision rounds nothing
    for good. Norm layers and `fp32_modules` are fp32 in every precision. Tensors that are `elsewhere`, as
    streamed ones are, stay where they are.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        fp32_modules: Sequence[str],
        elsewhere: Collection[torch.Tensor] = frozenset(),
    ) -> None:
        kept = fp32_parameters(model, fp32_modules)
        self._model, self._device, self._elsewhere = model, device, elsewhere
        self._placed: str | None = None
        self._loaded = [
            (parameter, parameter.data, name in kept)
            for name, parameter in model.named_parameters()
            if not parameter.requires_grad
            and parameter.dtype in DTYPES.values()
            and parameter not in elsewhere
        ]

    def place(self, precision: str) -> None:
        """Put them on the device in this precision, and with them whatever else is not there yet."""
        if precision != self._placed:
            self._placed = None
            for parameter, loaded, kept in self._loaded:
                self._convert(parameter, loaded, _dtype(precision, kept))
            self._move_the_rest()
            self._placed = precision

    def settle(self, precision: str) -> None:
        """Place them for the last time, letting go of each loaded tensor as soon as it is converted."""
        while self._loaded:
            parameter, loaded, kept = self._loaded.pop()
            self._convert(parameter, loaded, _dtype(precision, kept))
        self._move_the_rest()

    def _convert(self, parameter: nn.Parameter, loaded: torch.Tensor, dtype: torch.dtype) -> None:
        if (parameter.device, parameter.dtype) != (self._device, dtype):
            parameter.data = loaded  # frees the copy in the precision before
            parameter.data = loaded.to(self._device, dtype)

    def _move_the_rest(self) -> None:
        if not self._elsewhere:
            self._model.to(self._device)
            return
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            if tensor not in self._elsewhere and tensor.device != self._device:
                tensor.data = tensor.data.to(self._device)


def _dtype(precision: str, kept: bool) -> torch.dtype:
    return torch.float32 if kept else DTYPES[precision]

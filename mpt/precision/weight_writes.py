"""Undoing what a forward pass writes to the model's weights, without a copy of those it leaves alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.object_state import has_own_memory, mark_written
from mpt.precision.emulation import EagerMode


class WeightWrites(EagerMode):
    """Copies a weight just before an operator writes to it, as `nn.Embedding(max_norm=...)` does.

    Writes through `.data` leave a tensor's version counter alone, so the operators themselves are watched.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._before: dict[nn.Parameter, Tensor] = {}
        self._unwritten: dict[int, list[nn.Parameter]] = {}  # by the address of their storage
        self._watched = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For each forward pass. Watching is slow, so it ends with the first one that completes."""
        if self._watched:
            yield
            return
        homes = {p: p.data for p in self._model.parameters() if has_own_memory(p) and p not in self._before}
        self._unwritten = {}
        for parameter in homes:
            self._unwritten.setdefault(_address(parameter), []).append(parameter)
        with self:
            yield
        for parameter, home in homes.items():
            moved = _address(parameter) != _address(home) and parameter.shape == home.shape
            if moved and not torch.equal(parameter.data.to(home), home):  # by `weight.data = ...`
                self._before.setdefault(parameter, home.clone())
        self._watched = True

    def undo(self) -> bool:
        """Put back every weight that was written, and have later replays do so. True if one is trainable."""
        for parameter, before in self._before.items():
            parameter.data.copy_(before)
            mark_written(parameter)
        written, self._before = list(self._before), {}
        return any(parameter.requires_grad for parameter in written)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            arguments = func._schema.arguments
            given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
            written = [
                given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write
            ]
            for tensor in tree_leaves(written):
                if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                    for parameter in self._unwritten.pop(_address(tensor), ()):
                        self._before[parameter] = parameter.data.clone()
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

"""Undoing what a forward pass writes to the model's weights, without a copy of those it leaves alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.precision.emulation import EagerMode


class WeightWrites(EagerMode):
    """Copies a trainable weight just before an operator writes to it, as `nn.Embedding(max_norm=...)` does.

    Writes through `.data` leave a tensor's version counter alone, so the operators themselves are watched.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._before = {
            parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad
        }
        self._unwritten: dict[int, list[nn.Parameter]] = {}  # by the address of their storage
        for parameter in self._before:
            self._unwritten.setdefault(_address(parameter), []).append(parameter)
        self._watched = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For each forward pass. Watching is slow, so it ends with the first one that completes."""
        if self._watched:
            yield
            return
        with self:
            yield
        self._watched = True

    def undo(self) -> bool:
        """Put back every weight that has changed, and say whether there was one."""
        changed = False
        while self._before:
            parameter, before = self._before.popitem()
            if _address(parameter) != _address(before) and not torch.equal(parameter.data, before):
                parameter.data.copy_(before)
                changed = True
        return changed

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
                        self._before[parameter] = self._before[parameter].clone()
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

"""Errors for models that FSDP2 would train wrongly, or refuse in terms of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from mpt.errors import MptError

_WAY_OUT = "Such a model needs distributed.sharding=optimizer."
_CAUSES = {
    "mixed torch.Tensor and DTensor": "a block's weights can be used only inside that block's forward",
    "storage of size 0": "whatever a block computes for the loss must be among the values that it returns",
}


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for symptom, cause in _CAUSES.items():
            if symptom in str(error):
                raise MptError(f"Under distributed.sharding: full, {cause}. {_WAY_OUT}") from error
        raise


class ArgumentGuard:
    """FSDP2 may give a block a copy of a list or dict, and what the block writes there would be lost."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self._name = name
        self._given: set[int] = set()
        self._copies: list[tuple[Any, list[Any]]] = []
        block.register_forward_pre_hook(self._before_fsdp, prepend=True, with_kwargs=True)
        block.register_forward_pre_hook(self._after_fsdp, with_kwargs=True)
        block.register_forward_hook(self._after_block, prepend=True)

    def _before_fsdp(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._given = {id(each) for each in _containers((*args, *kwargs.values()))}

    def _after_fsdp(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        copies = (each for each in _containers((*args, *kwargs.values())) if id(each) not in self._given)
        self._copies = [(each, _items(each)) for each in copies]

    def _after_block(self, _: nn.Module, __: Any, output: Any) -> None:
        copies, self._copies = self._copies, []
        returned = {id(each) for each in _containers(output)}
        for copy, before in copies:
            if id(copy) not in returned and list(map(id, _items(copy))) != list(map(id, before)):
                raise MptError(
                    f"Under distributed.sharding: full, {self._name} would write to a copy of the "
                    f"{type(copy).__name__} that it is given, and the change would be lost. {_WAY_OUT}"
                )


def _containers(value: Any) -> Iterator[Any]:
    """Those that can be written to, at any depth."""
    if isinstance(value, list | dict) or _is_record(value):
        yield value
    for item in _items(value):
        yield from _containers(item)


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if _is_record(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else []


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)

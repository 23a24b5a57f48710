"""Any `torch.optim.Optimizer`, or several, over the master weights."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt.errors import InputError
from mpt.optim.base import OptimizerState, Update
from mpt.optim.groups import ParameterGroup
from mpt.optim.sparse import give_sparse_gradients
from mpt.precision.flat import FlatLayout

MakeOptimizers = Callable[[list[dict[str, Any]]], list[torch.optim.Optimizer]]


class CustomOptimizer:
    """Wraps the optimizers that `make` builds from param groups.

    Their updates may couple a tensor's elements, so they get whole tensors. A parameter that is not in
    `layout` is another worker's. It is there as a stand-in that has no memory and never gets a gradient, so
    that every worker builds the same optimizers and groups. Each step runs inside `stepping()`.
    """

    def __init__(
        self,
        make: MakeOptimizers,
        groups: Sequence[ParameterGroup],
        layout: FlatLayout,
        weights: Tensor,
        stepping: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._layout, self._stepping = layout, stepping
        self._masters = {name: nn.Parameter(view) for name, view in layout.named_views(weights).items()}
        given = {name: self._parameter(name, group) for group in groups for name in group.names}
        self._inner = make([{"params": [given[name] for name in g.names], **g.options} for g in groups])
        if len(self._inner) > 1:
            _check_divided(given, self._groups)
        sparse = [given[name] for group in groups for name in group.names if name in group.sparse]
        for inner in self._inner:
            give_sparse_gradients(inner, sparse)
        scales = {id(given[name]): group.lr_scale for group in groups for name in group.names}
        self._rates = [
            None
            if group.get("lr") is None
            else group["lr"] * scales.get(id(next(iter(group["params"]), None)), 1)
            for group in self._groups
        ]
        self._settings = [
            {key: repr(value) for key, value in group.items() if key != "params"} for group in self._groups
        ]
        self.base_lr = float(self._rates[0] or 0.0)

    def step(self, update: Update, gradients: Sequence[Tensor | None]) -> None:
        for master, gradient, used in zip(self._masters.values(), gradients, update.used, strict=True):
            master.grad = gradient if used else None
        arrived = [master.grad for master in self._masters.values() if master.grad is not None]
        if arrived and update.divisor != 1:
            torch._foreach_div_(arrived, update.divisor)
        for group, rate in zip(self._groups, self._rates, strict=True):
            if rate is not None:
                group["lr"] = rate * update.multiplier
        with self._stepping():
            for inner in self._inner:
                inner.step()
        for master in self._masters.values():
            master.grad = None

    def step_flat(self, update: Update, gradients: Tensor) -> None:
        self.step(update, self._layout.views(gradients))

    def state_dict(self) -> OptimizerState:
        tensors: dict[str, Tensor] = {}
        state = {
            n: inner.state[p] for inner in self._inner for n, p in self._masters.items() if p in inner.state
        }
        values = {
            "state": {name: _pack_whole(entry, name, tensors) for name, entry in state.items()},
            "groups": [
                _pack_whole(_changed_entries(group, settings), f"group{number}", tensors)
                for number, (group, settings) in enumerate(zip(self._groups, self._settings, strict=False))
            ],
        }
        return OptimizerState(tensors, values)

    def load_state_dict(self, values: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        own = ("group", *(f"{name}." for name in self._masters))
        stored = {path: tensor for path, tensor in tensors if path.startswith(own)}
        names = {id(master): name for name, master in self._masters.items()}
        saved, saved_groups = values["state"], iter(values["groups"])
        for inner in self._inner:
            whole = inner.state_dict()
            order = [names.get(id(p)) for group in inner.param_groups for p in group["params"]]
            whole["state"] = {
                number: _unpack(saved[name], stored, self._masters[name])
                for number, name in enumerate(order)
                if name is not None and name in saved
            }
            for group, packed in zip(whole["param_groups"], saved_groups, strict=False):
                group.update(_unpack(packed, stored, None))
            inner.load_state_dict(whole)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for inner in self._inner for group in inner.param_groups]

    def _parameter(self, name: str, group: ParameterGroup) -> nn.Parameter:
        parameter = self._masters.get(name)
        if parameter is None:
            parameter = nn.Parameter(torch.empty(group.shapes[name], device="meta"))
        vars(parameter).update(group.attributes.get(name, {}))
        return parameter


def _check_divided(parameters: dict[str, nn.Parameter], groups: list[dict[str, Any]]) -> None:
    holders = Counter(id(parameter) for group in groups for parameter in group["params"])
    for name, parameter in parameters.items():
        if holders[id(parameter)] != 1:
            fault = f"{name} is in two of them" if holders[id(parameter)] else f"none of them has {name}"
            raise InputError(
                f"optimizer: the target returned several optimizers, and {fault}. Give each parameter to "
                "exactly one, or leave it untrained with model.freeze."
            )


def _changed_entries(group: dict[str, Any], settings: dict[str, str]) -> dict[str, Any]:
    """The counters that some optimizers keep in their groups. Settings are the config's to give."""
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "lr") and repr(value) != settings.get(key)
    }


def _pack_whole(entry: dict[str, Any], path: str, tensors: dict[str, Tensor]) -> Any:
    """An entry with a value that no checkpoint can hold starts afresh at a resume, as the run has warned."""
    own: dict[str, Tensor] = {}
    try:
        packed = _pack(entry, path, own)
    except TypeError:
        return {"dict": []}
    tensors |= own
    return packed


def _pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Nested state as JSON, with each tensor moved to `tensors` and named by its path."""
    if isinstance(value, Tensor):
        tensors[path] = value.detach()
        return {"tensor": path}
    if isinstance(value, dict):
        return {"dict": [[key, _pack(item, f"{path}.{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_pack(item, f"{path}.{number}", tensors) for number, item in enumerate(value)]}
    if isinstance(value, float):
        return {"float": repr(float(value))}  # JSON has no inf
    if value is None or isinstance(value, bool | int | str):
        return value
    raise TypeError(f"{path} is a {type(value).__name__}")


def _unpack(packed: Any, tensors: dict[str, Tensor], master: Tensor | None) -> Any:
    match packed:
        case {"tensor": path}:
            saved = tensors[path]
            if master is not None and master.ndim > 1 and saved.shape == master.shape:
                # A fused kernel needs the state in its parameter's strides.
                return torch.empty_like(master, dtype=saved.dtype).copy_(saved)
            return saved.clone()
        case {"dict": items}:
            return {key: _unpack(item, tensors, master) for key, item in items}
        case {"list": items}:
            return [_unpack(item, tensors, master) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors, master) for item in items)
        case {"float": text}:
            return float(text)
    return packed

"""An optimizer of the user's own, over the master weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt.config import Config, Target
from mpt.config.targets import call_target
from mpt.errors import InputError
from mpt.optim.base import OptimizerState, Update
from mpt.optim.groups import ParameterGroup
from mpt.optim.sparse import give_sparse_gradients
from mpt.precision.flat import FlatLayout


class CustomOptimizer:
    """Wraps a `torch.optim.Optimizer`. Its update may couple a tensor's elements, so it gets whole ones."""

    def __init__(
        self, config: Config, groups: Sequence[ParameterGroup], layout: FlatLayout, weights: Tensor
    ) -> None:
        section = config.optimizer
        assert section.target
        self._layout = layout
        self._masters = {name: nn.Parameter(view) for name, view in layout.named_views(weights).items()}
        for group in groups:
            for name, attributes in group.attributes.items():
                if name in self._masters:
                    vars(self._masters[name]).update(attributes)
        rate = {} if section.lr is None else {"lr": section.lr}
        given = [{"params": [self._masters[n] for n in g.names], **rate, **g.options} for g in groups]
        self._inner = call_target(Target(target=section.target, args=section.args), "optimizer", given)
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise InputError(
                f"optimizer: {section.target} returned {type(self._inner).__name__}; "
                "it must return one torch.optim.Optimizer"
            )
        sparse = [self._masters[name] for group in groups for name in group.names if name in group.sparse]
        give_sparse_gradients(self._inner, sparse)
        scales = {id(self._masters[name]): group.lr_scale for group in groups for name in group.names}
        self._rates = [
            None
            if group.get("lr") is None
            else group["lr"] * scales.get(id(next(iter(group["params"]), None)), 1)
            for group in self._inner.param_groups
        ]
        self._settings = [
            {key: repr(value) for key, value in group.items() if key != "params"}
            for group in self._inner.param_groups
        ]
        self.base_lr = float(self._rates[0] or 0.0)

    def step(self, update: Update, gradients: Sequence[Tensor | None]) -> None:
        for master, gradient, used in zip(self._masters.values(), gradients, update.used, strict=True):
            master.grad = gradient if used else None
        if update.divisor != 1:
            torch._foreach_div_(
                [m.grad for m in self._masters.values() if m.grad is not None], update.divisor
            )
        for group, rate in zip(self._inner.param_groups, self._rates, strict=True):
            if rate is not None:
                group["lr"] = rate * update.multiplier
        self._inner.step()
        for master in self._masters.values():
            master.grad = None

    def step_flat(self, update: Update, gradients: Tensor) -> None:
        self.step(update, self._layout.views(gradients))

    def state_dict(self) -> OptimizerState:
        tensors: dict[str, Tensor] = {}
        state = {name: self._inner.state[p] for name, p in self._masters.items() if p in self._inner.state}
        values = {
            "state": {name: _pack_whole(entry, name, tensors) for name, entry in state.items()},
            "groups": [
                _pack_whole(_changed_entries(group, settings), f"group{number}", tensors)
                for number, (group, settings) in enumerate(
                    zip(self._inner.param_groups, self._settings, strict=False)
                )
            ],
        }
        return OptimizerState(tensors, values)

    def load_state_dict(self, values: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        stored = dict(tensors)
        whole = self._inner.state_dict()
        names = {id(master): name for name, master in self._masters.items()}
        order = [names.get(id(p)) for group in self._inner.param_groups for p in group["params"]]
        saved = values["state"]
        whole["state"] = {
            number: _unpack(saved[name], stored, self._masters[name])
            for number, name in enumerate(order)
            if name is not None and name in saved
        }
        for group, packed in zip(whole["param_groups"], values["groups"], strict=False):
            group.update(_unpack(packed, stored, None))
        self._inner.load_state_dict(whole)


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

"""AdamW, Adam and SGD as torch's fused kernels over flat buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.sgd import sgd

from mpt.precision.flat import FlatStorage
from mpt.training.groups import ParameterGroup


@dataclass(frozen=True)
class Update:
    """What one optimizer step applies."""

    used: np.ndarray  # by parameter. One that no worker used sees no decay and no momentum
    multiplier: float  # of the learning rate
    divisor: float  # of the gradients
    span: slice  # the part of the flat weights that is this worker's to update
    loose: Sequence[Tensor | None] | None = None  # by parameter, where they are not in the flat buffer


@dataclass
class OptimizerState:
    tensors: dict[str, Tensor]
    values: dict[str, Any]  # JSON


class Optimizer(Protocol):
    base_lr: float  # of the first group

    def step(self, update: Update) -> None: ...

    def capture(self) -> OptimizerState:
        """A private copy on the CPU."""

    def restore(self, state: OptimizerState) -> None: ...


def state_kinds(name: str, options: Sequence[dict[str, Any]]) -> list[str]:
    """The weight-sized buffers that the named optimizer keeps for groups with these options."""
    if name == "sgd":
        return ["momentum_buffer"] if any(group["momentum"] for group in options) else []
    amsgrad = any(group["amsgrad"] for group in options)
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]


class FlatOptimizer:
    """Neighbouring parameters of one group and step count are one tensor to the kernel.

    The updates are element-wise, so workers that share the weights and state can each take a span.
    """

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        groups: Sequence[ParameterGroup],
        storage: FlatStorage,
        allocate: Callable[[], Tensor],
    ) -> None:
        self._name, self._storage = name, storage
        self._options = [{**options, **group.options} for group in groups]
        self._rates = [o["lr"] * group.lr_scale for o, group in zip(self._options, groups, strict=True)]
        self.base_lr = self._rates[0]
        self._state = {kind: allocate() for kind in state_kinds(name, self._options)}
        self._flats = [storage.weights, *self._state.values()]
        self._views = [storage.layout.views(flat) for flat in self._flats]
        self._group_of = np.repeat(np.arange(len(groups)), [len(group.names) for group in groups])
        self._steps = np.zeros(len(self._group_of), dtype=np.int64)

    def step(self, update: Update) -> None:
        device = self._storage.weights.device
        divisor = (
            None
            if update.divisor == 1
            else torch.full((), update.divisor, dtype=torch.float32, device=device)
        )
        keys = np.where(update.used, self._steps * len(self._rates) + self._group_of, -1)
        for first, last in pairwise([0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]):
            if keys[first] >= 0 and (tensors := self._tensors(update, first, last)):
                group = self._group_of[first]
                apply = self._sgd if self._name == "sgd" else self._adam
                rate = self._rates[group] * update.multiplier
                apply(tensors, self._options[group], rate, int(self._steps[first]), divisor)
        self._steps += update.used

    def capture(self) -> OptimizerState:
        layout = self._storage.layout
        tensors = {
            f"{name}.{kind}": view
            for kind, flat in self._state.items()
            for name, view in layout.named_views(flat.to("cpu", copy=True)).items()
        }
        return OptimizerState(tensors, {"steps": dict(zip(layout.names, self._steps.tolist(), strict=True))})

    def restore(self, state: OptimizerState) -> None:
        layout = self._storage.layout
        for kind, flat in self._state.items():
            for name, view in layout.named_views(flat).items():
                if (saved := state.tensors.get(f"{name}.{kind}")) is not None:
                    view.copy_(saved)
        self._steps[:] = [state.values["steps"][name] for name in layout.names]

    def _tensors(self, update: Update, first: int, last: int) -> list[list[Any]]:
        """Gradients, weights, then each kind of state, for a run of parameters."""
        if update.loose is not None:
            return [list(update.loose[first:last]), *(views[first:last] for views in self._views)]
        offsets = self._storage.layout.offsets
        start, stop = max(offsets[first], update.span.start), min(offsets[last], update.span.stop)
        return (
            [[flat[start:stop]] for flat in (self._storage.gradients, *self._flats)] if start < stop else []
        )

    def _adam(
        self,
        tensors: list[list[Tensor]],
        options: dict[str, Any],
        lr: float,
        steps: int,
        divisor: Tensor | None,
    ) -> None:
        gradients, weights, means, squares, *peaks = tensors
        count = torch.full((), steps + 1, dtype=torch.float32, device=weights[0].device)
        # torch.optim's wrapper sorts the tensors and counts for each, which costs a small model 2% of a step.
        kernel = torch._fused_adamw_ if self._name == "adamw" else torch._fused_adam_
        kernel(
            weights,
            gradients,
            means,
            squares,
            peaks[0] if options["amsgrad"] else [],
            [count] * len(weights),
            grad_scale=divisor,
            amsgrad=options["amsgrad"],
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            lr=lr,
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            maximize=options["maximize"],
        )

    def _sgd(
        self, tensors: list[list[Any]], options: dict[str, Any], lr: float, steps: int, divisor: Tensor | None
    ) -> None:
        gradients, weights, *momenta = tensors
        sgd(
            weights,
            gradients,
            momenta[0] if options["momentum"] else [None] * len(weights),
            foreach=False,
            fused=True,
            grad_scale=divisor,
            weight_decay=options["weight_decay"],
            momentum=options["momentum"],
            lr=lr,
            # torch starts the momentum at the first gradient, which is an undamped step from zero.
            dampening=options["dampening"] if steps else 0.0,
            nesterov=options["nesterov"],
            maximize=options["maximize"],
        )

"""AdamW, Adam and SGD as torch's fused kernels over flat buffers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from mpt.optim.base import OptimizerState, Update
from mpt.optim.groups import ParameterGroup
from mpt.precision.flat import FlatLayout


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
        layout: FlatLayout,
        weights: Tensor | list[Tensor],
        allocate: Callable[[Tensor], Tensor],
    ) -> None:
        """Weights given as a list lie outside any flat buffer, and are updated by `step` alone."""
        flat = weights if isinstance(weights, Tensor) else weights[0].new_empty(()).expand(layout.size)
        self._name, self._layout, self._device = name, layout, flat.device
        self._options = [{**options, **group.options} for group in groups]
        self._rates = [o["lr"] * group.lr_scale for o, group in zip(self._options, groups, strict=True)]
        self.base_lr = self._rates[0]
        self._state = {kind: allocate(flat) for kind in state_kinds(name, self._options)}
        self._flats = [flat, *self._state.values()]
        self._views = [
            layout.views(flat) if weights is flat else weights,
            *map(layout.views, self._state.values()),
        ]
        numbers = {name: number for number, group in enumerate(groups) for name in group.names}
        self._group_of = np.array([numbers[name] for name in layout.names], dtype=np.int64)
        self._steps = np.zeros(len(self._group_of), dtype=np.int64)

    def step(self, update: Update, gradients: Sequence[Tensor | None]) -> None:
        for first, last in self._runs(update):
            self._apply(update, first, [list(each[first:last]) for each in (gradients, *self._views)])
        self._steps += update.used

    def step_flat(self, update: Update, gradients: Tensor, span: slice = slice(None)) -> None:
        """Update the elements in `span` alone."""
        offsets, (low, high, _) = self._layout.offsets, span.indices(len(gradients))
        for first, last in self._runs(update):
            start, stop = max(offsets[first], low), min(offsets[last], high)
            if start < stop:
                self._apply(update, first, [[flat[start:stop]] for flat in (gradients, *self._flats)])
        self._steps += update.used

    def state_dict(self) -> OptimizerState:
        tensors = {
            f"{name}.{kind}": view
            for kind, flat in self._state.items()
            for name, view in self._layout.named_views(flat).items()
        }
        return OptimizerState(
            tensors, {"steps": dict(zip(self._layout.names, self._steps.tolist(), strict=True))}
        )

    def load_state_dict(self, values: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        own = self.state_dict().tensors
        for name, saved in tensors:
            if name in own:
                own[name].copy_(saved)
        self._steps[:] = [values["steps"][name] for name in self._layout.names]

    def _runs(self, update: Update) -> Iterator[tuple[int, int]]:
        """The runs of used parameters that have one group and one step count."""
        keys = np.where(update.used, self._steps * len(self._rates) + self._group_of, -1)
        edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
        return ((first, last) for first, last in pairwise(edges) if first < last and keys[first] >= 0)

    def _apply(self, update: Update, first: int, tensors: list[list[Any]]) -> None:
        """`tensors` are the gradients, the weights, then each kind of state, of the run from `first` on."""
        divisor = None if update.divisor == 1 else self._full((), update.divisor)
        group, apply = self._group_of[first], self._sgd if self._name == "sgd" else self._adam
        rate = self._rates[group] * update.multiplier
        apply(tensors, self._options[group], rate, int(self._steps[first]), divisor)

    def _full(self, shape: tuple[int, ...], value: float) -> Tensor:
        return torch.full(shape, value, dtype=torch.float32, device=self._device)

    def _adam(
        self,
        tensors: list[list[Tensor]],
        options: dict[str, Any],
        lr: float,
        steps: int,
        divisor: Tensor | None,
    ) -> None:
        gradients, weights, means, squares, *peaks = tensors
        adam(
            weights,
            gradients,
            means,
            squares,
            peaks[0] if options["amsgrad"] else [],
            list(self._full((len(weights),), steps).unbind()),
            foreach=False,
            fused=True,
            decoupled_weight_decay=self._name == "adamw",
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

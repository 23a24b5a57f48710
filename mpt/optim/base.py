"""The interface between the engine and an optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Update:
    """The settings of one optimizer step."""

    used: np.ndarray  # by parameter. One that no worker used sees no decay and no momentum
    multiplier: float  # of the learning rate
    divisor: float  # of the gradients


@dataclass
class OptimizerState:
    tensors: dict[str, Tensor]  # the optimizer's own, not copies
    values: dict[str, Any]  # JSON


class Optimizer(Protocol):
    """Updates fp32 master weights that lie in one flat buffer."""

    base_lr: float  # of the first group

    def step(self, update: Update, gradients: Sequence[Tensor | None]) -> None:
        """Apply a gradient for each parameter, in the layout's order."""

    def step_flat(self, update: Update, gradients: Tensor) -> None:
        """Apply gradients that lie in a flat buffer with the weights' layout."""

    def state_dict(self) -> OptimizerState: ...

    def load_state_dict(self, values: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take what `state_dict` gave. It reads all of `tensors`, and passes over other parameters' state."""


def merge_values(values: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return one optimizer's JSON state from those of several owners. Its mappings are by parameter."""
    busiest = max(values, key=lambda own: len(str(own)))  # one that owns nothing has no counters
    return {
        key: {name: entry for own in values for name, entry in own[key].items()} if isinstance(v, dict) else v
        for key, v in busiest.items()
    }

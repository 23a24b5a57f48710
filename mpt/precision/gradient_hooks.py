"""Hooks that take each gradient off its parameter as soon as the backward pass produces it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

# Added to the rows of a sparse gradient, so that a row whose gradient is 0 is still known in the dense sum.
TOUCHED = 1e-20


class GradientHooks(ABC):
    """A subclass says where a gradient is added, in fp32 and times the pass's factor."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._working = list(parameters)
        self._hooks: list[RemovableHandle] = []
        self._factor: float | Tensor = 1.0
        self._discard: Tensor | None = None
        self._paused = False
        self._extremes: list[Tensor] | None = None

    def close(self) -> None:
        """Take the hooks off. They keep the model alive, in a cycle that the garbage collector misses."""
        while self._hooks:
            self._hooks.pop().remove()

    def collect(self) -> None:
        """Fold the gradients that the backward pass left for its end."""
        for index, working in enumerate(self._working):
            if working.grad is not None:
                self._fold(index, working)

    def watch_peak(self) -> None:
        """Have `take_peak` follow the gradients as they arrive, at the cost of one more read of each."""
        self._extremes = []

    def take_peak(self) -> Tensor | None:
        """The largest magnitude of any gradient since the last call, before its factor."""
        if not self._extremes:
            return None
        extremes, self._extremes = self._extremes, []
        return torch.stack(extremes).abs().max()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave gradients on the model's own parameters, and drop any that are still there at the end."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            for working in self._working:
                if working.grad is not None:
                    working.grad = None

    @abstractmethod
    def _add(self, index: int, gradient: Tensor) -> None: ...

    def _set_factor(self, factor: float | Tensor) -> None:
        """A tensor factor of 0 discards the gradients, even NaN."""
        self._factor, self._discard = factor, None
        if isinstance(factor, Tensor):
            self._discard = factor <= 0
            self._factor = factor.masked_fill(self._discard, 1)  # `_fold` zeroes all but the marks

    def _add_scaled(self, total: Tensor, gradient: Tensor) -> Tensor:
        if isinstance(self._factor, Tensor):
            return total.addcmul_(gradient, self._factor)
        return total.add_(gradient, alpha=self._factor)

    def _hook(self) -> None:
        self._hooks = self._hooks or [
            working.register_post_accumulate_grad_hook(partial(self._fold, index))
            for index, working in enumerate(self._working)
            if working.requires_grad  # a step may freeze a weight for a while, and `collect` covers it later
        ]

    def _fold(self, index: int, working: Tensor) -> None:
        gradient = working.grad
        if self._paused or gradient is None:
            return
        working.grad = None
        rows = gradient._indices()[0] if gradient.is_sparse else None
        if gradient.is_sparse:
            gradient = gradient.float().to_dense()
        if self._discard is not None:
            gradient.masked_fill_(self._discard, 0)
        if self._extremes is not None and gradient.numel():
            self._extremes += torch.aminmax(gradient)
        if rows is not None:
            gradient[rows] += TOUCHED
        self._add(index, gradient)

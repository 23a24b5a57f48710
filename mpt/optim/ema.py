"""An exponential moving average of the weights."""

from collections.abc import Iterable

from torch import Tensor

from mpt.precision.flat import FlatLayout

_SWAPPED_AT_ONCE = 1 << 20


class MovingAverage:
    """Averages a flat buffer of weights, starting at their initial values."""

    def __init__(self, weights: Tensor, decay: float, every: int) -> None:
        self.average = weights.clone()
        self.updates = 0
        self._weights, self._decay, self._every = weights, decay, every

    def update(self, updates: int) -> None:
        """Catch up with this many optimizer steps; a window of them is taken as one longer stride."""
        strides = (self.updates + updates) // self._every - self.updates // self._every
        self.updates += updates
        if strides:
            self.average.lerp_(self._weights, 1 - self._decay**strides)

    def swap(self) -> None:
        """Exchange the weights and their average, a piece at a time, so that it takes little memory."""
        pieces = (each.view(-1).split(_SWAPPED_AT_ONCE) for each in (self._weights, self.average))
        for weights, average in zip(*pieces, strict=True):
            kept = weights.clone()
            weights.copy_(average)
            average.copy_(kept)

    def load(self, updates: int, layout: FlatLayout, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.updates, views = updates, layout.named_views(self.average)
        for name, saved in weights:
            if name in views:
                views[name].copy_(saved)

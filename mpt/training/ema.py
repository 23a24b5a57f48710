"""An exponential moving average of the weights."""

from torch import Tensor


class MovingAverage:
    """It starts at the initial weights. Buffers are the model's own."""

    def __init__(self, weights: Tensor, decay: float, every: int) -> None:
        self.average = weights.clone()
        self.updates = 0
        self._weights, self._decay, self._every = weights, decay, every

    def follow(self, updates: int) -> None:
        """Catch up with this many optimizer steps; a window of them is taken as one longer stride."""
        strides = (self.updates + updates) // self._every - self.updates // self._every
        self.updates += updates
        if strides:
            self.average.lerp_(self._weights, 1 - self._decay**strides)

"""Counting the validations since a metric last improved."""

import math
from dataclasses import dataclass
from typing import Any

from mpt.config.train import Best


@dataclass
class Patience:
    """A value improves on the best so far by more than `min_delta` plus `threshold` times its size."""

    best: Best
    min_delta: float = 0.0
    threshold: float = 0.0
    misses: int = 0
    best_value: float | None = None
    best_step: int = 0
    _last_step: int = -1

    def observe(self, step: int, value: float) -> None:
        """Count the validation at `step`, once. A value that is not finite is a miss."""
        if step <= self._last_step:
            return
        self._last_step = step
        if math.isfinite(value) and self._improves(value):
            self.best_value, self.best_step, self.misses = value, step, 0
        else:
            self.misses += 1

    def state_dict(self) -> dict[str, Any]:
        counters = [self.misses, self.best_value, self.best_step, self._last_step]
        return {"best": self.best.model_dump(), "counters": counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A resume that watches another metric starts to count afresh."""
        if state["best"] == self.best.model_dump():
            self.misses, self.best_value, self.best_step, self._last_step = state["counters"]

    def _improves(self, value: float) -> bool:
        if self.best_value is None:
            return True
        gain = self.best_value - value if self.best.mode == "min" else value - self.best_value
        return gain > self.min_delta + self.threshold * abs(self.best_value)

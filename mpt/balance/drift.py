"""Noticing that replicas move further and further apart."""

import math
import statistics
from typing import Any

WINDOWS = 10
MIN_RISE = math.log(1.3)
# Ten readings of pure noise lie this close to a rising line once in 10,000 tries; one jump never does.
MIN_CORRELATION = 0.92


class DriftGuard:
    """Asks for a shorter window when the drift of the last ten windows rose steadily, by 30% or more."""

    def __init__(self) -> None:
        self._logs: list[float] = []

    def observe(self, drift: float) -> float | None:
        """Take one window's drift, in any unit. Returns the factor to nudge the anchor by, if any."""
        if not 0 < drift < math.inf:
            return None
        self._logs = logs = [*self._logs[1 - WINDOWS :], math.log(drift)]
        if len(logs) < WINDOWS or logs[-1] - logs[0] < MIN_RISE:
            return None
        if statistics.correlation(range(WINDOWS), logs) < MIN_CORRELATION:
            return None
        self.reset()
        return 0.5

    def reset(self) -> None:
        """Forget the readings: those of windows of another length cannot be compared."""
        self._logs = []

    def state_dict(self) -> dict[str, Any]:
        return {"logs": list(self._logs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logs = list(state["logs"])

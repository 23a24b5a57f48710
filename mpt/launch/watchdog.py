"""Detecting hung workers from their heartbeats."""

from collections.abc import Sequence

from mpt.launch.workers.state import WorkerState
from mpt.worker.heartbeat import Phase

# A longer gap between two looks means that the launcher itself was held up, or the whole job suspended.
_LONGEST_GAP = 1.0
_UNTIMED = (Phase.LOADING, Phase.EXEMPT)


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._beats: list[tuple[int, Phase]] = []
        self._looked_at: float | None = None
        self._quiet = 0.0

    def is_hung(self, workers: Sequence[WorkerState], now: float) -> bool:
        """Whether no worker has made progress for the timeout, and none is exempt."""
        alive = [worker for worker in workers if not worker.ended]
        beats = [(worker.beats, worker.phase) for worker in alive]
        exempt = not alive or any(worker.phase in _UNTIMED or worker.at_prompt for worker in alive)
        if exempt or beats != self._beats or self._looked_at is None:
            self._quiet = 0.0
        else:
            self._quiet += min(now - self._looked_at, _LONGEST_GAP)
        self._beats, self._looked_at = beats, now
        return self._quiet >= self._timeout

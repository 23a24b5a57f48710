"""Experiment trackers, which read a run's events and send them elsewhere."""

from typing import Protocol

from mpt.runs.events import Event


class Tracker(Protocol):
    def write(self, event: Event) -> None:
        """Take the workers' next event. Each start of the workers begins with a `Started`."""

    def close(self) -> None: ...

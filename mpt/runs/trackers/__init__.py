"""Experiment trackers, which read a run's events and send them elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mpt.config import Config, LogConfig
from mpt.runs.events import Event, Severity, Status
from mpt.runs.folder import RunFolder


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is opened with."""

    folder: RunFolder
    config: Config  # without credentials, and so fit to upload
    log: LogConfig  # with them
    id: str | None  # the tracker's own, from an earlier launch of this run
    tell: Callable[[Severity, str], None]  # the user


class Tracker(Protocol):
    @property
    def id(self) -> str | None:
        """The tracker's name for this run. Under a new one, it is sent every event from the start."""

    def write(self, event: Event) -> None:
        """Take the workers' next event. If this raises, the tracker is opened again and gets it again."""

    def close(self, status: Status) -> None: ...

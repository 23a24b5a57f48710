"""Passing a run's new events to the trackers that its config turns on."""

from collections.abc import Callable

from mpt.config import Config
from mpt.runs.events import Event, Started
from mpt.runs.folder import RunFolder
from mpt.runs.trackers import Tracker


class EventForwarder:
    def __init__(self, folder: RunFolder, config: Config, warn: Callable[[str], None]) -> None:
        self._folder, self._config, self._warn = folder, config, warn
        self._trackers: list[Tracker] | None = None

    def write(self, event: Event) -> None:
        if self._trackers is None and isinstance(event, Started):  # so a refused start leaves no trace
            self._trackers = self._open()
        for tracker in self._trackers or ():
            tracker.write(event)

    def close(self) -> None:
        for tracker in self._trackers or ():
            tracker.close()

    def _open(self) -> list[Tracker]:
        if not self._config.log.tensorboard:
            return []
        try:
            from mpt.runs.trackers.tensorboard import TensorBoardTracker
        except ImportError:
            self._warn("warning: log.tensorboard needs `pip install tensorboard`; going on without it.")
            return []
        return [TensorBoardTracker(self._folder.tensorboard)]

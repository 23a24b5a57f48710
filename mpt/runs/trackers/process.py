"""The process that feeds one tracker from a run's events, apart from the launcher and the workers.

Its standard input is a `TrackerJob` on one line and, when the run ends, the run's status on another.
"""

import contextlib
import json
import os
import pkgutil
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mpt.config import Config
from mpt.config.secrets import remember_secrets, without_secrets
from mpt.errors import InputError
from mpt.runs.events import Note, Severity, Status
from mpt.runs.folder import RunFolder, replacing
from mpt.runs.reader import EventReader
from mpt.runs.trackers import TrackedRun, Tracker
from mpt.runs.writer import EventWriter

TRACKERS = {
    "tensorboard": "mpt.runs.trackers.tensorboard:TensorBoardTracker",
    "wandb": "mpt.runs.trackers.wandb:WandbTracker",
    "mlflow": "mpt.runs.trackers.mlflow:MlflowTracker",
    "target": "mpt.runs.trackers.target:TargetTracker",
}
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 30.0


class TrackerJob(BaseModel, defer_build=True):
    name: str
    run_dir: Path
    config: Config


class EventForwarder:
    """Sends a tracker the events that it has not had yet, and keeps its place in the run folder."""

    def __init__(self, job: TrackerJob) -> None:
        self._job, self._folder = job, RunFolder(job.run_dir)
        remember_secrets(job.config)
        self._config = without_secrets(job.config)
        self._state_file = self._folder.tracker_state(job.name)
        self._state: dict[str, Any] = {"id": None, "offset": 0}
        with contextlib.suppress(OSError, ValueError):
            self._state |= json.loads(self._state_file.read_bytes())
        self._tracker: Tracker | None = None
        self._warned = False

    def run(self, ending: "queue.SimpleQueue[Status]") -> None:
        """Forward events until the run's status arrives in `ending`. A failing tracker is tried again."""
        pause, status = 0.0, None
        while status is None:
            with contextlib.suppress(queue.Empty):
                status = ending.get(timeout=pause)
            try:
                self._forward(status)
                pause = _POLL_SECONDS
            except InputError as error:
                return self._tell("warning", str(error).removeprefix(f"log.{self._job.name}: "))
            except Exception as error:
                self._tracker, pause = None, _RETRY_SECONDS
                if not self._warned:
                    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                    self._tell(
                        "warning",
                        f"{reason.rstrip('.')}. Training goes on, and it will be tried again.",
                    )
                self._warned = True

    def _forward(self, status: Status | None) -> None:
        if self._tracker is None:
            run = TrackedRun(self._folder, self._config, self._job.config.log, self._state["id"], self._tell)
            self._tracker = pkgutil.resolve_name(TRACKERS[self._job.name])(run)
            # The workers come first, but only from here: on a busy machine, a client's import would starve.
            os.nice(max(0, 10 - os.nice(0)))
            if self._tracker.id != self._state["id"]:
                self._save(id=self._tracker.id, offset=0)
        events = EventReader(self._folder.worker_events, offset=self._state["offset"])
        for event in events.read():
            self._tracker.write(event)
            self._save(offset=events.offset)
        if status:
            self._tracker.close(status)

    def _save(self, **changes: object) -> None:
        self._state |= changes
        with contextlib.suppress(OSError), replacing(self._state_file) as draft:
            draft.write_text(json.dumps(self._state))

    def _tell(self, severity: Severity, text: str) -> None:
        message = f"log.{self._job.name}: {text}"
        with (
            contextlib.suppress(OSError),
            contextlib.closing(EventWriter(self._folder.launcher_events)) as file,
        ):
            file.write(Note(severity=severity, code="tracker", message=message))


def main() -> None:
    launcher, sys.stdin = sys.stdin, open(os.devnull)  # noqa: SIM115
    job = TrackerJob.model_validate_json(launcher.readline())
    ending: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=lambda: ending.put(launcher.readline().strip() or "failed"), daemon=True).start()
    os.chdir(job.config.workdir)
    EventForwarder(job).run(ending)


if __name__ == "__main__":
    main()

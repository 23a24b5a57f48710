"""Recording a run from the launcher: its config, launcher events, logs and reports."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mpt.checkpoint.durable import atomic_file
from mpt.config import Config, dump_config
from mpt.launch.root_cause import failed
from mpt.launch.run_folder.claim import Claim
from mpt.launch.run_folder.provenance import describe_launch
from mpt.launch.run_folder.snapshot import FolderSnapshot
from mpt.launch.tracking import TrackerProcesses
from mpt.runs.events import Ended, Event, Launched, Saved, Started, Steps
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader, last_event
from mpt.runs.writer import EventWriter

_REPORT_SECONDS = 60.0


class RunRecorder:
    """Writes to the run folder. Until workers have trained, all that was written can be rolled back."""

    def __init__(
        self, claim: Claim, config: Config, say: Callable[[str], None], config_file: Path | None = None
    ) -> None:
        self.folder = folder = claim.folder
        self.resumed = claim.resumed
        self.training = False  # the current workers are past set-up
        self.trained = False  # some workers of this launch have taken a step
        self.say = say
        self.trackers: TrackerProcesses | None = None
        self._config, self._config_file = config, config_file
        last = last_event(folder.launcher_events, Launched, Ended)
        self._was_completed = isinstance(last, Ended) and last.status == "completed"
        self._snapshot = FolderSnapshot(claim)
        written = folder.worker_events.stat().st_size if folder.worker_events.exists() else 0
        self._events = EventReader(folder.worker_events, offset=written)
        self._report_due = 0.0
        self._warned = False

    @property
    def spoils_earlier_run(self) -> bool:
        """Whether recording a failure would change an earlier launch's outcome, with nothing trained."""
        return self.resumed and not self.trained and (self._was_completed or not self.training)

    def open(self) -> None:
        self.folder.launcher_events.parent.mkdir(exist_ok=True)
        self.folder.launcher_events.touch()
        self.folder.log(0).parent.mkdir(exist_ok=True)
        # A resume's config waits until workers accept it, or a kill could leave one that never resumes.
        if not self.resumed:
            _replace(self.folder.config, dump_config(self._config).encode())

    def begin(self, restart: int) -> None:
        self.training = False
        self.write(describe_launch(self._config, restart, self.folder, self._config_file))

    def write(self, event: Event) -> None:
        self._try(_append, self.folder, event)

    def follow(self, output: Sequence[tuple[int, str]]) -> None:
        """Log workers' output, and keep up with their events."""
        self._try(self._log, output)
        kinds = {type(event) for event in self._events.read()}
        self.trained = self.trained or Steps in kinds or Saved in kinds
        if Started in kinds:
            self.training = True
            if self.resumed:
                self._try(_replace, self.folder.config, dump_config(self._config).encode())
        if self.trained:  # any sooner, they could send events that are then rolled back
            self._try(self._follow_trackers)
        if not self._report_due or (Saved in kinds and time.monotonic() > self._report_due):
            self._report()

    def end(self, ended: Ended) -> None:
        self.write(ended)
        self._report()
        if self.trackers and self._config.log.trackers and (self.trained or self.training):
            self._try(self._follow_trackers)
            for note in self.trackers.finish(ended.status, self.say):
                self.write(note)
            self._try(self._follow_trackers)
            self._report()

    def roll_back(self) -> None:
        """Leave the folder as it was found, or not at all."""
        self._snapshot.restore()

    def _follow_trackers(self) -> None:
        if self.trackers:
            self.trackers.start()
            if text := self.trackers.output():
                self.say(text.rstrip("\n"))
                with self.folder.log(0).with_stem("log-target").open("a", encoding="utf-8") as file:
                    file.write(text)

    def _log(self, output: Sequence[tuple[int, str]]) -> None:
        for rank, text in output:
            with self.folder.log(rank).open("a", encoding="utf-8", newline="") as file:
                file.write(text)

    def _report(self) -> None:
        self._report_due = time.monotonic() + _REPORT_SECONDS
        self._try(_write_reports, self.folder)

    def _try(self, write: Callable[..., None], *arguments: object) -> None:
        """Call `write`, and warn once if it fails: a log that cannot be written must not end the run."""
        try:
            write(*arguments)
        except Exception as error:
            if not self._warned:
                self.say(f"warning: logs and reports in {self.folder.path} may be incomplete: {error}")
            self._warned = True


def close_abandoned(path: Path) -> None:
    """Record the end of a run whose launcher was killed."""
    folder = RunFolder(path)
    last = last_event(folder.launcher_events, Launched, Ended)
    if isinstance(last, Launched):
        message = "The launcher was killed, so its workers were stopped without a last checkpoint."
        _append(folder, failed(message))
    if last:
        _write_reports(folder)


def _write_reports(folder: RunFolder) -> None:
    from mpt.runs.reports.write import write_reports  # slow to import, so it waits until workers are starting

    write_reports(folder)


def _append(folder: RunFolder, event: Event) -> None:
    with contextlib.closing(EventWriter(folder.launcher_events)) as writer:
        writer.write(event)


def _replace(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)

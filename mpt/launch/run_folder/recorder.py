"""Recording a run from the launcher: its config, launcher events, logs and reports."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mpt.checkpoint.durable import atomic_file
from mpt.config import Config, dump_config
from mpt.launch.root_cause import failed
from mpt.launch.run_folder.claim import Claim, owned_paths
from mpt.launch.run_folder.provenance import describe_launch
from mpt.runs.events import Ended, Event, Launched, Saved, Started, Steps
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader, last_event
from mpt.runs.trackers.forwarder import EventForwarder
from mpt.runs.writer import EventWriter

_REPORT_SECONDS = 60.0


class RunRecorder:
    """Writes to the run folder. Until workers have trained, all that was written can be rolled back."""

    def __init__(self, claim: Claim, config: Config, warn: Callable[[str], None]) -> None:
        self.folder = folder = claim.folder
        self.resumed = claim.resumed
        self.training = False  # the current workers are past set-up
        self.trained = False  # some workers of this launch have taken a step
        self._claim, self._config, self._warn = claim, config, warn
        self._logs = folder.log(0).parent
        self._absent = [path for path in (*owned_paths(folder), self._logs) if not path.exists()]
        self._sizes = {path: path.stat().st_size for path in self._appended_files()}
        replaced = (folder.config, folder.report, folder.report_html)
        self._contents = {path: path.read_bytes() for path in replaced if path.exists()}
        self._events = EventReader(folder.worker_events, offset=self._sizes.get(folder.worker_events, 0))
        self._trackers = EventForwarder(folder, config, warn)
        self._report_due = 0.0
        self._warned = False

    def open(self) -> None:
        self.folder.launcher_events.parent.mkdir(exist_ok=True)
        self.folder.launcher_events.touch()
        self._logs.mkdir(exist_ok=True)
        # A resume's config waits until workers accept it, or a kill could leave one that never resumes.
        if not self._claim.resumed:
            _replace(self.folder.config, dump_config(self._config).encode())

    def begin(self, restart: int) -> None:
        self.training = False
        self.write(describe_launch(self._config, restart))

    def write(self, event: Event) -> None:
        self._try(_append, self.folder, event)

    def follow(self, output: Sequence[tuple[int, str]]) -> None:
        """Log workers' output, and keep up with their events."""
        self._try(self._log, output)
        kinds = set()
        for event in self._events.read():
            kinds.add(type(event))
            self._try(self._trackers.write, event)
        self.trained = self.trained or Steps in kinds or Saved in kinds
        if Started in kinds:
            self.training = True
            if self._claim.resumed:
                self._try(_replace, self.folder.config, dump_config(self._config).encode())
        if not self._report_due or (Saved in kinds and time.monotonic() > self._report_due):
            self._report()

    def end(self, ended: Ended) -> None:
        self.write(ended)
        self._try(self._trackers.close)
        self._report()

    def roll_back(self) -> None:
        """Leave the folder as it was found, or not at all."""
        self._try(self._trackers.close)
        if self._claim.created:
            shutil.rmtree(self.folder.path, ignore_errors=True)
            for parent in self._claim.created[1:]:
                with contextlib.suppress(OSError):
                    parent.rmdir()
            return
        for path in self._appended_files():
            if path in self._sizes:
                os.truncate(path, self._sizes[path])
            else:
                path.unlink()
        for path, content in self._contents.items():
            if path.read_bytes() != content:
                _replace(path, content)
        for path in self._absent if self._claim.resumed else [*self._absent, self.folder.lock]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _appended_files(self) -> list[Path]:
        return [*self.folder.launcher_events.parent.glob("*.jsonl"), *self._logs.glob("rank*.log")]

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
                self._warn(f"warning: logs and reports in {self.folder.path} may be incomplete: {error}")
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

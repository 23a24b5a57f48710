"""Finding run folders and reading them, once or as they grow."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from mpt.config.secrets import remember_secrets, without_secrets
from mpt.errors import InputError
from mpt.redaction import redact
from mpt.runs.events import Event, Launched, Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader
from mpt.runs.run import Run
from mpt.runs.thinned import kept_thinned

REPORT_ROWS = 200_000


def load_run(directory: str | os.PathLike[str], row_limit: int | None = None) -> Run:
    """Read a run, finished or not. With `row_limit`, longer series are thinned, keeping their spikes."""
    folder = RunFolder(Path(directory))
    if not is_run(folder.path):
        raise InputError(_why_no_run(folder.path))
    kept = kept_thinned(folder, row_limit) if row_limit else None
    follower = RunFollower(folder, row_limit, with_steps=kept is None)
    for _ in follower.poll():
        pass
    if kept is not None:
        follower.run.series = kept
    return follower.run


class RunFollower:
    """Keeps a Run up to date with its folder."""

    def __init__(self, folder: RunFolder, row_limit: int | None, with_steps: bool = True) -> None:
        self.run = Run(folder, row_limit)
        self._launcher = EventReader(folder.launcher_events)
        self._workers = EventReader(folder.worker_events, with_steps)

    def poll(self) -> Iterator[Event]:
        """Each new event, once the run has taken it in."""
        run = self.run
        # Asked first: a launcher that is already gone has written all that it ever will.
        run.alive = is_training(run.folder)
        launcher_events = list(self._launcher.read())
        if not run.config:
            run.config = _read_config(run.folder.config)
        for event in self._workers.read():
            if isinstance(event, Started):  # a resume's config is written once the workers accept it
                run.config = _read_config(run.folder.config)
            run.apply(event)
            yield event
        for event in launcher_events:
            if isinstance(event, Launched):
                event.command = [redact(word) for word in event.command]
            run.apply(event, from_launcher=True)
            yield event
        run.gaps = self._gaps()

    def _gaps(self) -> list[str]:
        run = self.run
        gaps = [] if run.config else ["config.yaml is missing or unreadable."]
        for reader, lost in ((self._launcher, "how the run ended"), (self._workers, "what was trained")):
            name = f"events/{reader.path.name}"
            if reader.damaged_lines:
                gaps.append(f"{name} has {reader.damaged_lines} damaged line(s), which were passed over.")
            if run.alive:
                continue
            if reader.torn:
                gaps.append(f"{name} ends in a torn line, which was passed over.")
            if not reader.path.exists():
                gaps.append(f"{name} is missing, so {lost} is not known.")
        return gaps


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return os.path.isfile(folder.launcher_events) or os.path.isfile(folder.worker_events)


def find_runs(path: Path) -> list[Path]:
    """The run at `path`, or else the runs directly inside it, oldest first."""
    if is_run(path):
        return [path]
    try:
        runs = [child for child in path.iterdir() if is_run(child)]
    except OSError:
        runs = []
    if not runs:
        raise InputError(_why_no_run(path))
    return sorted(runs, key=lambda run: (_last_written(run), run.name))


def _last_written(path: Path) -> float:
    return max(file.stat().st_mtime for file in (path / "events").glob("*.jsonl"))


def _why_no_run(path: Path) -> str:
    if not os.path.exists(path):
        return f"{path}: no such folder. Give the folder that `mpt train` printed."
    if not path.is_dir():
        return f"{path} is a file. Give the run's folder."
    return f"{path} is not a run folder: it has no events/*.jsonl. Give the folder that `mpt train` printed."


def _read_config(path: Path) -> dict:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    remember_secrets(config)  # earlier releases saved them
    return without_secrets(config) if isinstance(config, dict) else {}


def is_training(folder: RunFolder) -> bool:
    """Return whether a launcher holds the run."""
    try:
        with folder.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False

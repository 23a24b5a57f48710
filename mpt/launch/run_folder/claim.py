"""Creating and locking a run folder for a new run or a resume."""

import contextlib
import itertools
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mpt.errors import InputError
from mpt.launch.run_folder.lock import locked
from mpt.runs.events import Launched
from mpt.runs.folder import RunFolder
from mpt.runs.reader import last_event


@dataclass(frozen=True)
class Claim:
    folder: RunFolder
    lock: int
    resumed: bool
    created: list[Path]  # the folders made for it, innermost first


@contextlib.contextmanager
def claim_folder(path: Path | None, name: str, may_resume: bool) -> Iterator[Claim]:
    """Lock `path`, or a new folder under `runs/`."""
    with contextlib.ExitStack() as stack:
        try:
            folder, created = _make_folder(path.absolute()) if path else _make_new_folder(name)
            lock = stack.enter_context(locked(folder))
            _refuse_foreign_files(folder)
        except OSError as error:
            raise InputError(
                f"Cannot use {path or 'runs'} as a run folder: {error.strerror}. Choose another --run-dir."
            ) from None
        if holds_run(folder) and not may_resume:
            raise InputError(
                f"{folder.path} already holds a run, which is never overwritten. "
                f"Choose another --run-dir, or go on with: {resume_command(folder)}"
            )
        resumed = holds_run(folder) and folder.config.exists()
        last_event(folder.launcher_events, Launched)  # refuses a newer format
        yield Claim(folder, lock, resumed, created)


def holds_run(folder: RunFolder) -> bool:
    return folder.launcher_events.exists()


def resume_command(folder: RunFolder) -> str:
    path = folder.path.relative_to(Path.cwd()) if folder.path.is_relative_to(Path.cwd()) else folder.path
    return shlex.join(["mpt", "train", "--resume", str(path)])


def owned_paths(folder: RunFolder) -> list[Path]:
    """What a run writes, and would overwrite. A scheduler may have made logs/ already."""
    return [
        *(folder.config, folder.launcher_events.parent, folder.checkpoints),
        *(folder.model, folder.ema, folder.frozen, folder.report, folder.report_html),
        *(folder.pretrained, folder.model_spec, folder.reference),
    ]


def _refuse_foreign_files(folder: RunFolder) -> None:
    found = [path.name for path in owned_paths(folder) if path.is_file() or any(path.glob("*"))]
    if found and not holds_run(folder):
        raise InputError(
            f"{folder.path} is not a run folder, but holds {', '.join(found)}, which a run would overwrite. "
            "Choose another --run-dir."
        )


def _make_folder(path: Path) -> tuple[RunFolder, list[Path]]:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    return RunFolder(path), missing


def _make_new_folder(name: str) -> tuple[RunFolder, list[Path]]:
    parent, created = _make_folder(Path("runs").absolute())
    words = re.sub(r"[^\w.]+", "-", name).strip("-.")[:48] or "run"
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{words}"
    paths = (parent.path / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return RunFolder(path), [path, *created]

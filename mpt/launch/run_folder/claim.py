"""Creating and locking a run folder for a new run or a resume."""

import contextlib
import itertools
import json
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.errors import InputError
from mpt.launch.run_folder.lock import locked
from mpt.runs.events import Launched
from mpt.runs.folder import RunFolder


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
            if not folder.lock.exists():  # so that a refusal leaves no lock file
                _refuse_foreign_files(folder)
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
        if resumed:
            refuse_newer_format(folder)
        yield Claim(folder, lock, resumed, created)


def holds_run(folder: RunFolder) -> bool:
    return folder.launcher_events.exists()


def resume_command(folder: RunFolder) -> str:
    near = folder.path.is_relative_to(Path.cwd())
    return shlex.join(
        ["mpt", "train", "--resume", str(folder.path.relative_to(Path.cwd()) if near else folder.path)]
    )


def events_of(path: Path, *kinds: str) -> list[dict[str, Any]]:
    leads = tuple(f'{{"event":"{kind}"'.encode() for kind in kinds)
    events = []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            if line.startswith(leads):
                with contextlib.suppress(ValueError):  # torn by a kill
                    events.append(json.loads(line))
    return events


def owned_paths(folder: RunFolder) -> list[Path]:
    """What a run writes, and would overwrite. A scheduler may have made logs/ already."""
    return [
        *(folder.config, folder.launcher_events.parent, folder.checkpoints),
        *(folder.model, folder.ema, folder.frozen, folder.report, folder.report_html),
        folder.pretrained,
    ]


def refuse_newer_format(folder: RunFolder) -> None:
    written = max(
        (event.get("format", 1) for event in events_of(folder.launcher_events, "launched")), default=1
    )
    if written > Launched.format:
        raise InputError(
            f"{folder.path} is in run format {written}, and this mpt knows up to {Launched.format}. "
            "Upgrade mpt."
        )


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

"""Finding checkpoints in a run's `checkpoints/` folder. No torch."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from mpt.checkpoint.manifest import STATE, Damaged, Manifest, read_manifest, verify
from mpt.config.section import did_you_mean
from mpt.errors import InputError

# The serial number leads, so that a save made after falling back to an earlier step still sorts last.
_NAME = re.compile(r"([0-9]{6,})-step-([0-9]+)")
WEIGHTS = "model.safetensors"
MOST_TRIES = 50

T = TypeVar("T")


def listed(checkpoints: Path) -> list[Path]:
    """Every checkpoint, whole or not, from oldest to newest."""
    if not checkpoints.is_dir():
        return []
    return sorted((path for path in checkpoints.iterdir() if _NAME.fullmatch(path.name)), key=_serial)


def next_name(checkpoints: Path, step: int) -> str:
    serial = max(map(_serial, listed(checkpoints)), default=0) + 1
    return f"{serial:06d}-step-{step}"


def is_whole(path: Path) -> bool:
    try:
        verify(path)
    except Damaged:
        return False
    return True


def newest_whole(checkpoints: Path) -> tuple[Path | None, list[str]]:
    """The newest checkpoint that matches its checksums, and what is wrong with each newer one."""
    passed_over: list[str] = []
    for path in reversed(listed(checkpoints)):
        try:
            verify(path)
        except Damaged as damage:
            passed_over.append(str(damage))
        else:
            return path, passed_over
    return None, passed_over


def best(checkpoints: Path, whole: Callable[[Path], bool] = is_whole) -> Path | None:
    """The whole checkpoint with the best score, by the newest score's metric. The earliest wins a tie."""
    scored = {
        path: manifest for path, manifest in manifests(checkpoints).items() if manifest.score is not None
    }
    if not scored:
        return None
    newest = next(reversed(scored.values()))
    sign = 1 if newest.mode == "min" else -1
    ranks = {
        path: sign * manifest.score
        for path, manifest in scored.items()
        if manifest.score is not None and (manifest.metric, manifest.mode) == (newest.metric, newest.mode)
    }
    return next((path for path in sorted(ranks, key=ranks.__getitem__) if whole(path)), None)


def manifests(checkpoints: Path) -> dict[Path, Manifest]:
    """The manifests that can be read, from oldest to newest."""
    found = {}
    for path in listed(checkpoints):
        with contextlib.suppress(Damaged):
            found[path] = read_manifest(path)
    return found


def read_named(checkpoints: Path, name: str, read: Callable[[Path], T]) -> T:
    """Return `read` of the checkpoint that a user asks for: `best`, `latest`, a folder's name or a step.

    A run that is training may replace that checkpoint meanwhile. It is then looked for again.
    """
    for _ in range(MOST_TRIES):
        before = _entries(checkpoints)
        try:
            path = _named(checkpoints, name)
            with holding(path):
                verify(path)
                return read(path)
        except (InputError, OSError, RuntimeError):  # torch raises the last for a file that is gone
            if _entries(checkpoints) == before:
                break
    path = _named(checkpoints, name, is_whole)  # so it is really damaged, and `best` takes the next best
    with holding(path):
        verify(path)
        return read(path)


@contextlib.contextmanager
def holding(path: Path, alone: bool = False) -> Iterator[bool]:
    """Keep rotation from deleting a checkpoint. Rotation asks with `alone`, and gets False if it is held.

    The lock is on the weights' file, which stays the same one when a checkpoint's state is amended.
    """
    with contextlib.ExitStack() as stack:
        held = True
        try:
            file = stack.enter_context((path / WEIGHTS).open("r+b" if alone else "rb"))  # as NFS demands
            fcntl.flock(file, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            held = False
        except OSError:  # there is no such file, or the file system has no locks
            pass
        yield held


@contextlib.contextmanager
def pinned(checkpoints: Path, name: str) -> Iterator[str]:
    """Yield a name that goes on meaning the weights that `name` means now, in any process."""
    with contextlib.ExitStack() as locks:

        def pin(path: Path) -> str:
            if not locks.enter_context(holding(path)):
                raise Damaged(path, "it is being deleted")
            step = str(read_manifest(path).step)
            # A checkpoint has another name for an instant while it is amended, but always the same step.
            return step if _named(checkpoints, step) == path else path.name

        yield read_named(checkpoints, name, pin)


def _named(checkpoints: Path, name: str, whole: Callable[[Path], bool] = lambda _: True) -> Path:
    paths = listed(checkpoints)
    names = [path.name for path in paths]
    available = f"it has {', '.join(names)}" if names else "it has none"
    if name == "best":
        if found := best(checkpoints, whole):
            return found
        raise InputError(
            f"{checkpoints} has no best checkpoint (that takes validation and checkpoint.best); {available}"
        )
    for path in reversed(paths):
        if name in ("latest", path.name, path.name.rpartition("-")[2]):
            return path
    if not paths:
        raise InputError(f"{checkpoints.parent} has no checkpoint yet")
    hint = did_you_mean(name, ["final", "best", "latest"]) or f"; {available}"
    raise InputError(f'{checkpoints} has no checkpoint "{name}"{hint}')


def _entries(checkpoints: Path) -> set[tuple[str, int]]:
    if not checkpoints.is_dir():
        return set()
    with os.scandir(checkpoints) as entries:
        return {(entry.name, entry.inode()) for entry in entries}


def read_state(path: Path) -> dict[str, Any]:
    """Everything in a checkpoint that is not a tensor."""
    read_manifest(path)
    try:
        return dict(json.loads((path / STATE).read_bytes()))
    except (OSError, ValueError) as error:
        raise Damaged(path, f"cannot read {STATE} ({error})") from None


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])

"""Which checkpoints stay. No torch."""

import contextlib
import shutil
from pathlib import Path

from mpt.checkpoint import store

SCRAP = ".scrap-"  # leads the name of a folder that is being written or deleted


class Rotation:
    """Keeps the newest `keep` whole checkpoints and the best. Damaged ones stay, and do not count.

    One that a command is reading stays until a later rotation.
    """

    def __init__(self, checkpoints: Path, keep: int) -> None:
        self._checkpoints = checkpoints
        self._keep = keep
        self._verdicts: dict[Path, tuple[object, bool]] = {}

    def is_whole(self, path: Path) -> bool:
        """Reads the files only if they have changed since it last did."""
        stamp = _stamp(path)
        if path not in self._verdicts or self._verdicts[path][0] != stamp:
            self._verdicts[path] = (stamp, store.is_whole(path))
        return self._verdicts[path][1]

    def trust(self, path: Path) -> None:
        """Record that `path` has just been verified."""
        self._verdicts[path] = (_stamp(path), True)

    def best(self) -> Path | None:
        return store.best(self._checkpoints, self.is_whole)

    def rotate(self) -> None:
        whole = {
            path: manifest.step
            for path, manifest in store.manifests(self._checkpoints).items()
            if self.is_whole(path)
        }
        # Two saves of one step count as one, or the second would push out the only step to fall back on.
        newest_of_step = {step: path for path, step in whole.items()}
        distinct = [path for path in whole if path == newest_of_step[whole[path]]]
        for path in whole.keys() - {*distinct[-self._keep :], self.best()}:
            self.retire(path)
        self.clear_scrap()

    def retire(self, path: Path) -> None:
        """Remove a checkpoint, unless a command is reading it."""
        with store.holding(path, alone=True) as unused:
            if unused:
                self.remove(path)

    def remove(self, path: Path) -> None:
        self._verdicts.pop(path, None)
        with contextlib.suppress(OSError):  # one checkpoint too many is no reason to stop training
            shutil.rmtree(path.rename(path.with_name(SCRAP + path.name)))

    def clear_scrap(self) -> None:
        for path in self._checkpoints.glob(f"{SCRAP}*"):
            shutil.rmtree(path, ignore_errors=True)


def _stamp(path: Path) -> object:
    try:
        stats = {file.name: file.stat() for file in path.iterdir()}
    except OSError:
        return None
    return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}

"""Writing checkpoints."""

import contextlib
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpt.checkpoint import store
from mpt.checkpoint.durable import sync_path, write_failure
from mpt.checkpoint.manifest import MANIFEST, STATE, Damaged, Manifest, Mode, read_manifest, verify
from mpt.checkpoint.rotation import SCRAP, Rotation
from mpt.checkpoint.tensors import Tensors, encode
from mpt.errors import MptError
from mpt.runs.events import Saved


@dataclass(frozen=True)
class Snapshot:
    """The content of one checkpoint."""

    step: int
    files: dict[str, Tensors]  # each becomes <key>.safetensors
    state: dict[str, Any]
    score: float | None = None


class Saver:
    """Writes a checkpoint straight from the live tensors, so that it needs no memory for a copy.

    Training waits only until the system has the bytes. A thread then waits for the disk, reads the
    checkpoint back, publishes it and calls `on_saved`.

    A *provisional* checkpoint guards the work done against what comes next, such as a validation. It does
    not count towards `keep`, and the next checkpoint replaces it, unless `amend` has made it an ordinary one.

    Scores compete only with those of the same `metric` and `mode`, which a resume may change.
    """

    def __init__(
        self,
        checkpoints: Path,
        keep: int,
        mode: Mode,
        on_saved: Callable[[Saved], None],
        metric: str | None = None,
    ) -> None:
        self._checkpoints = checkpoints
        self._mode = mode
        self._metric = metric
        self._on_saved = on_saved
        self._rotation = Rotation(checkpoints, keep)
        self._rotation.clear_scrap()
        self._best_score = self._earlier_best_score()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self._provisional: Path | None = None

    def is_best(self, score: float | None) -> bool:
        """Whether `score` beats that of every checkpoint saved so far, before a resume too."""
        if score is None or not math.isfinite(score):
            return False
        if self._best_score is None:
            return True
        return score < self._best_score if self._mode == "min" else score > self._best_score

    def save(self, snapshot: Snapshot, provisional: bool = False) -> None:
        """Write the files. The snapshot may change as soon as this returns."""
        self.wait()
        is_best = self._take_score(snapshot.score)
        path, draft = self._next_folders(snapshot.step)
        with self._explaining_failure(snapshot.step):
            self._write(draft, snapshot)
            if provisional:
                # The process may be killed at once. If the power fails too, the checksums tell.
                draft = draft.rename(path)
        replaced, self._provisional = self._provisional, path if provisional else None
        self._writing = self._thread.submit(self._publish, draft, path, snapshot.step, is_best, replaced)

    def amend(self, step: int, state: dict[str, Any], score: float | None, keep: bool) -> None:
        """Give the provisional checkpoint of `step` a later state and a score, with no second write."""
        assert self._provisional
        path, is_best = self._provisional, self._take_score(score)
        self._provisional = None if keep else path
        earlier, text = self._writing, json.dumps(state).encode()

        def amend_when_published() -> None:
            if earlier:
                earlier.result()
            with self._explaining_failure(step):
                self._replace_state(path, step, text, score)
            if is_best:
                self._on_saved(Saved(step=step, name=path.name, best=True))
            if keep:
                self._rotation.rotate()

        self._writing = self._thread.submit(amend_when_published)

    def wait(self) -> None:
        """Return once the last save is on the disk. Raises MptError if it failed."""
        if self._writing is not None:
            writing, self._writing = self._writing, None
            writing.result()

    def check(self) -> None:
        """Raise MptError if a save has failed. Never waits."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def _take_score(self, score: float | None) -> bool:
        if is_best := self.is_best(score):
            self._best_score = score
        return is_best

    def _next_folders(self, step: int) -> tuple[Path, Path]:
        """Where the next checkpoint will be, and where it is written first."""
        path = self._checkpoints / store.next_name(self._checkpoints, step)
        return path, path.with_name(SCRAP + path.name)

    def _earlier_best_score(self) -> float | None:
        if (path := self._rotation.best()) is None:
            return None
        manifest = read_manifest(path)
        return manifest.score if (manifest.metric, manifest.mode) == (self._metric, self._mode) else None

    def _write(self, draft: Path, snapshot: Snapshot) -> None:
        draft.mkdir(parents=True, exist_ok=True)
        contents = {f"{key}.safetensors": encode(tensors) for key, tensors in snapshot.files.items()}
        files = {name: self._write_file(draft / name, pieces) for name, pieces in contents.items()}
        self._write_state(draft, snapshot.step, json.dumps(snapshot.state).encode(), snapshot.score, files)

    def _write_state(
        self, draft: Path, step: int, state: bytes, score: float | None, files: dict[str, dict[str, Any]]
    ) -> None:
        (draft / STATE).write_bytes(state)
        files = {**files, STATE: {"bytes": len(state), "sha256": hashlib.sha256(state).hexdigest()}}
        score = score if score is not None and math.isfinite(score) else None
        (draft / MANIFEST).write_bytes(Manifest(step, score, self._metric, self._mode, files).encode())

    def _replace_state(self, path: Path, step: int, state: bytes, score: float | None) -> None:
        """Two files change, so a second folder links to the tensors. At each instant one is whole."""
        successor, draft = self._next_folders(step)
        files = read_manifest(path).files
        draft.mkdir()
        for name in files.keys() - {STATE}:
            try:
                os.link(path / name, draft / name)
            except OSError:  # a file system without hard links
                shutil.copyfile(path / name, draft / name)
        self._write_state(draft, step, state, score, files)
        for each in (*draft.iterdir(), draft):
            sync_path(each)
        draft.rename(successor)
        sync_path(self._checkpoints)
        self._rotation.remove(path)
        successor.rename(path)
        self._rotation.trust(path)

    def _write_file(self, path: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
        digest, size = hashlib.sha256(), 0
        with path.open("wb") as file:
            for piece in pieces:
                hashing = self._thread.submit(digest.update, piece)
                size += file.write(piece)
                hashing.result()
        return {"bytes": size, "sha256": digest.hexdigest()}

    def _publish(self, draft: Path, path: Path, step: int, is_best: bool, replaced: Path | None) -> None:
        with self._explaining_failure(step):
            for each in (*draft.iterdir(), draft):
                sync_path(each)
            verify(draft)
            draft.rename(path)
            sync_path(self._checkpoints)
            sync_path(self._checkpoints.parent)
        self._rotation.trust(path)
        self._on_saved(Saved(step=step, name=path.name, best=is_best))
        if replaced:
            self._rotation.retire(replaced)
        if draft != path:  # a provisional checkpoint, which had its name already, pushes no other out
            self._rotation.rotate()

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, Damaged) as error:
            self._rotation.clear_scrap()
            reason = write_failure(error) if isinstance(error, OSError) else f"it read back wrong ({error})"
            raise MptError(
                f"cannot write the checkpoint of step {step} in {self._checkpoints}: {reason}. "
                "Earlier checkpoints are untouched"
            ) from error

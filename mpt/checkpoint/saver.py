"""Writing checkpoints while training goes on."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mpt.checkpoint import store
from mpt.checkpoint.durable import sync_folder, synced_file, write_failure
from mpt.checkpoint.manifest import MANIFEST, STATE, Damaged, Manifest, Mode, read_manifest, verify
from mpt.checkpoint.rotation import SCRAP, Rotation
from mpt.checkpoint.tensors import encode
from mpt.errors import MptError
from mpt.runs.events import Saved


@dataclass(frozen=True)
class Snapshot:
    """A run at one step. Nothing may change its tensors until they are written."""

    step: int
    files: dict[str, dict[str, torch.Tensor]]  # each becomes <key>.safetensors
    state: dict[str, Any]
    score: float | None = None


class Saver:
    """Writes one checkpoint at a time on a thread of its own, which also calls `on_saved`.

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

    def is_best(self, score: float | None) -> bool:
        """Whether `score` beats that of every checkpoint saved so far, before a resume too."""
        if score is None or not math.isfinite(score):
            return False
        if self._best_score is None:
            return True
        return score < self._best_score if self._mode == "min" else score > self._best_score

    def save(self, snapshot: Snapshot) -> None:
        """Start writing. Waits only for an unfinished save, so that a slow disk cannot pile up copies."""
        self.wait()
        is_best = self.is_best(snapshot.score)
        if is_best:
            self._best_score = snapshot.score
        state = json.dumps(snapshot.state).encode()  # now, as training goes on to change what it refers to
        self._writing = self._thread.submit(self._write, snapshot, state, is_best)

    def wait(self) -> None:
        """Return once the last save is on the disk. Raises MptError if it failed."""
        if self._writing is not None:
            writing, self._writing = self._writing, None
            writing.result()

    def check(self) -> None:
        """Raise MptError if a save has failed. Never waits."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def _earlier_best_score(self) -> float | None:
        if (path := self._rotation.best()) is None:
            return None
        manifest = read_manifest(path)
        return manifest.score if (manifest.metric, manifest.mode) == (self._metric, self._mode) else None

    def _write(self, snapshot: Snapshot, state: bytes, is_best: bool) -> None:
        try:
            path = self._publish(snapshot, state)
        except (OSError, Damaged) as error:
            self._rotation.clear_scrap()
            reason = write_failure(error) if isinstance(error, OSError) else f"it read back wrong ({error})"
            raise MptError(
                f"cannot write the checkpoint of step {snapshot.step} in {self._checkpoints}: {reason}. "
                "Earlier checkpoints are untouched"
            ) from error
        self._on_saved(Saved(step=snapshot.step, name=path.name, best=is_best))
        self._rotation.rotate()

    def _publish(self, snapshot: Snapshot, state: bytes) -> Path:
        path = self._checkpoints / store.next_name(self._checkpoints, snapshot.step)
        draft = path.with_name(SCRAP + path.name)
        draft.mkdir(parents=True, exist_ok=True)
        contents = {f"{key}.safetensors": encode(tensors) for key, tensors in snapshot.files.items()}
        files = {name: _write_file(draft / name, pieces) for name, pieces in contents.items()}
        files[STATE] = _write_file(draft / STATE, [state])
        score = snapshot.score if snapshot.score is not None and math.isfinite(snapshot.score) else None
        manifest = Manifest(snapshot.step, score, self._metric, self._mode, files)
        _write_file(draft / MANIFEST, [manifest.encode()])
        sync_folder(draft)
        verify(draft)
        draft.rename(path)
        sync_folder(self._checkpoints)
        sync_folder(self._checkpoints.parent)
        self._rotation.trust(path)
        return path


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with synced_file(path) as file:
        for piece in pieces:
            digest.update(piece)
            size += file.write(piece)
    return {"bytes": size, "sha256": digest.hexdigest()}

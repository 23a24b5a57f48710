"""Saving a run's checkpoints and its final weights."""

import contextlib
import json
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from mpt.checkpoint import store
from mpt.checkpoint.durable import atomic_file
from mpt.checkpoint.manifest import read_manifest
from mpt.checkpoint.saver import Saver, Snapshot
from mpt.checkpoint.tensors import Tensors, load_each, read_tensors, read_widened, write_sealed
from mpt.checkpoint.weights import FROZEN_CHECKSUM, FrozenFile, read_frozen
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.errors import MptError
from mpt.runs.events import Note, Restored
from mpt.runs.folder import RunFolder
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Job

# A checkpoint before a validation is passed over only if it would take this long to write,
SLOW_SAVE_SECONDS = 1.0
# and the work that it would guard took less than this many times as long.
WORK_PER_SAVE = 10


def is_worth_saving(unsaved_seconds: float, save_seconds: float) -> bool:
    """Whether work should be saved before a validation, where no checkpoint is due."""
    return save_seconds < SLOW_SAVE_SECONDS or unsaved_seconds >= WORK_PER_SAVE * save_seconds


class CheckpointManager:
    """All workers call it alike. Rank 0 writes, and the others send it the tensors that they own."""

    def __init__(
        self, job: Job, group: Group, context: WorkerContext, events: EventQueue, val_changes: int
    ) -> None:
        self._folder, self._group, self._context, self._events = (
            RunFolder(job.run_dir),
            group,
            context,
            events,
        )
        self.enabled = job.keep and not job.check
        data = job.config.data
        self.guards_validation = self.enabled and bool(data.val or data.val_fraction or job.config.preview)
        best = self._best = job.config.checkpoint.best
        self._saver: Saver | None = None
        self._warned_of_metric = False
        self._saved_step = read_manifest(job.checkpoint).step if job.checkpoint and group.rank == 0 else 0
        self._provisional_step: int | None = None
        self._final_step: int | None = None
        self._saved_at, self._save_seconds = time.monotonic(), 0.0
        if self.enabled and group.rank == 0:
            keep, mode, metric = (
                job.config.checkpoint.keep,
                best.mode if best else "min",
                best.metric if best else None,
            )
            if metric and val_changes:  # scores compete only under one name
                metric += f" on validation data {val_changes + 1}"
            self._saver = Saver(self._folder.checkpoints, keep, mode, events.send, metric)

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """The value of `checkpoint.best.metric`, if validation gave a finite one."""
        if not (self.enabled and self._best and metrics):
            return None
        if self._best.metric not in metrics and not self._warned_of_metric:
            self._warned_of_metric = True
            message = (
                f'checkpoint.best.metric is "{self._best.metric}", and validation gives '
                f"{', '.join(metrics)}. No best checkpoint is kept."
            )
            self._events.announce(Note(severity="warning", code="best-metric", message=message))
        score = metrics.get(self._best.metric, math.nan)
        return score if math.isfinite(score) else None

    def is_best(self, score: float | None) -> bool:
        return score is not None and self._group.broadcast(bool(self._saver and self._saver.is_best(score)))

    def should_guard(self, step: int, due: bool) -> bool:
        """Whether to save the work up to `step` before users' code runs that is not training."""
        worth = due or is_worth_saving(time.monotonic() - self._saved_at, self._save_seconds)
        return self._group.broadcast(worth and step != self._saved_step)

    def is_provisional(self, step: int) -> bool:
        return step == self._provisional_step

    def save(
        self,
        step: int,
        files: dict[str, Tensors],
        state: dict[str, Any],
        score: float | None = None,
        provisional: bool = False,
    ) -> None:
        self._context.beat(Phase.EXEMPT)  # a slow disk is not a hang
        start = time.monotonic()
        if self._saver:
            self._saver.save(Snapshot(step, files, state, score), provisional)
        else:
            _send_to_writer(files.values())
        self._saved_step, self._provisional_step = step, step if provisional else None
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - start
        self._context.beat(Phase.WAITING)

    def amend(self, step: int, state: dict[str, Any], score: float | None, keep: bool) -> None:
        """Bring the provisional checkpoint up to date. With `keep` it becomes an ordinary one."""
        self._provisional_step = None
        if self._saver:
            self._saver.amend(step, state, score, keep)

    def has_final(self, step: int) -> bool:
        return step == self._final_step

    def write_final(
        self, step: int, files: dict[str, Tensors], extra_state: dict[str, str], frozen: FrozenFile
    ) -> None:
        """Write the "model" and "ema" weights, with the run's frozen weights unless those stay apart."""
        self._final_step = step
        self.wait()
        if self._saver:
            self._write_weights(files, extra_state, frozen)
        else:
            _send_to_writer(files.values())

    def write_best_as_final(self, frozen: FrozenFile) -> bool:
        """Write the best checkpoint's weights as the final ones. Returns False if there is no whole one."""
        self.wait()
        best = store.best(self._folder.checkpoints) if self._saver else None
        if best:
            paths = {name: best / f"{name}.safetensors" for name in ("model", "ema")}
            self._folder.ema.unlink(missing_ok=True)  # a resume may have turned `ema` on after the best step
            files = {name: read_tensors(path) for name, path in paths.items() if path.is_file()}
            self._write_weights(files, store.read_state(best).get("extra_state", {}), frozen)
            self._events.announce(Restored(step=read_manifest(best).step))
        return self._group.broadcast(best is not None)

    def _write_weights(
        self, files: Mapping[str, Tensors], extra_state: dict[str, str], frozen: FrozenFile
    ) -> None:
        if extra_state:
            with atomic_file(self._folder.extra_state) as file:
                file.write(json.dumps(extra_state).encode())
        stored = read_frozen(self._folder, frozen.sha256) if frozen.sha256 and not frozen.is_apart else {}
        metadata = {FROZEN_CHECKSUM: frozen.sha256} if frozen.sha256 else {}
        for name, tensors in files.items():
            others = {
                k: read_widened(self._folder.frozen, k, t) for k, t in stored.items() if k not in tensors
            }
            path = self._folder.ema if name == "ema" else self._folder.model
            write_sealed(path, {**others, **tensors}, metadata)

    def rename_final(self, step: int) -> None:
        """Training goes on past an earlier end, whose weights are then no longer the final ones."""
        for path in (self._folder.model, self._folder.ema) if self._saver else ():
            if path.exists():
                path.replace(path.with_stem(f"{path.stem}-step-{step}"))

    def check(self) -> None:
        """Raise if a write has failed."""
        if self._saver:
            self._saver.check()

    def wait(self) -> None:
        """Return once the last checkpoint is on the disk."""
        if self._saver:
            self._context.beat(Phase.EXEMPT)
            self._saver.wait()

    def close(self) -> None:
        """Let a checkpoint on its way reach the disk, whatever has ended the run."""
        with contextlib.suppress(MptError):
            self.wait()


def _send_to_writer(files: Iterable[Tensors]) -> None:
    for tensors in files:
        deque(load_each(tensors), maxlen=0)

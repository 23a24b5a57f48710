"""Saving a run's checkpoints and its final weights."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from mpt.checkpoint.saver import Saver, Snapshot
from mpt.checkpoint.tensors import Tensors, load_each, widened, write_tensors
from mpt.checkpoint.weights import read_frozen
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.errors import MptError
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Job


class CheckpointManager:
    """All workers call it alike. Rank 0 writes, and the others send it the tensors that they own."""

    def __init__(self, job: Job, group: Group, context: WorkerContext, events: EventQueue) -> None:
        self._folder, self._group, self._context, self._events = (
            RunFolder(job.run_dir),
            group,
            context,
            events,
        )
        self.enabled = job.keep and not job.check
        best = self._best = job.config.checkpoint.best
        self._saver: Saver | None = None
        self._warned_of_metric = False
        if self.enabled and group.rank == 0:
            keep, mode, metric = (
                job.config.checkpoint.keep,
                best.mode if best else "min",
                best.metric if best else None,
            )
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

    def save(self, step: int, files: dict[str, Tensors], state: dict[str, Any], score: float | None) -> None:
        self._context.beat(Phase.EXEMPT)  # a slow disk is not a hang
        if self._saver:
            self._saver.save(Snapshot(step, files, state, score))
        else:
            _send_to_writer(files.values())
        self._context.beat(Phase.WAITING)

    def write_final(self, files: dict[str, Tensors], frozen_sha256: str | None) -> None:
        """Write the "model" and "ema" weights, with the run's frozen weights if a checksum is given."""
        self.wait()
        if not self._saver:
            _send_to_writer(files.values())
            return
        stored = read_frozen(self._folder, frozen_sha256) if frozen_sha256 else {}
        for name, tensors in files.items():
            frozen = {key: widened(tensor) for key, tensor in stored.items() if key not in tensors}
            write_tensors(self._folder.ema if name == "ema" else self._folder.model, {**frozen, **tensors})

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

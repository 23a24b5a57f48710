"""What a run leaves on disk: checkpoints, and the final weights."""

import math
from collections.abc import Mapping

from torch import Tensor

from mpt.checkpoint.saver import Saver
from mpt.checkpoint.tensors import read_tensors, write_tensors
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.training.state import capture
from mpt.training.trainer import Trainer


class Keeper:
    """All workers call it alike, and rank 0 writes."""

    def __init__(self, trainer: Trainer) -> None:
        job = trainer.job
        self._trainer, self._folder = trainer, RunFolder(job.run_dir)
        self._best = job.config.checkpoint.best
        self._keeping = job.keep and not job.check
        self._saver: Saver | None = None
        self._missed_metric = False
        if self._keeping and trainer.group.rank == 0:
            metric = self._best.metric if self._best else None
            keep, on_saved = job.config.checkpoint.keep, trainer.stepper.mail.send
            self._saver = Saver(
                self._folder.checkpoints, keep, self._best.mode if self._best else "min", on_saved, metric
            )

    def check(self) -> None:
        """Raise if a write has failed."""
        if self._saver:
            self._saver.check()

    def offer(self, step: int, metrics: Mapping[str, float], *, due: bool, validated: bool) -> bool:
        """Save if that is due, or if the metrics are the best so far. Returns whether it did."""
        if not self._keeping:
            return False
        score = self._score(metrics)
        if not due and score is not None:
            due = self._trainer.group.broadcast(bool(self._saver and self._saver.is_best(score)))
        if due:
            if self._saver:
                self._saver.wait()  # so that two copies of the state are never held at once
            snapshot = capture(self._trainer, step, validated, score)
            if self._saver and snapshot:
                self._saver.save(snapshot)
        return due

    def finish(self, final: bool) -> None:
        """Wait for the last checkpoint, and write the weights if they are `final`."""
        if not self._saver:
            return
        self._saver.wait()
        if final:
            trainer = self._trainer
            write_tensors(self._folder.model, self._whole(trainer.stepper.replica.masters.storage.weights))
            if trainer.ema:
                write_tensors(self._folder.ema, self._whole(trainer.ema.average))

    def _whole(self, flat: Tensor) -> dict[str, Tensor]:
        weights = self._trainer.stepper.replica.named_weights(flat)
        if self._trainer.materials.built.adapter_only or not self._folder.frozen.exists():
            return weights
        frozen = read_tensors(self._folder.frozen)
        return weights | {
            n: t.float() if t.is_floating_point() and t.itemsize < 4 else t for n, t in frozen.items()
        }

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        if not self._best or not metrics:
            return None
        if self._best.metric not in metrics and not self._missed_metric:
            self._missed_metric = True
            message = (
                f'checkpoint.best.metric is "{self._best.metric}", and validation gives '
                f"{', '.join(metrics)}. No best checkpoint is kept."
            )
            self._trainer.stepper.mail.announce(Note(severity="warning", code="best-metric", message=message))
        score = metrics.get(self._best.metric, math.nan)
        return score if math.isfinite(score) else None

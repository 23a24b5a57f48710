"""What a run leaves on disk: checkpoints, and the final weights."""

import contextlib
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mpt.checkpoint.saver import Saver
from mpt.checkpoint.tensors import write_tensors
from mpt.checkpoint.weights import read_frozen
from mpt.errors import MptError
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.training.replica import frozen_weights
from mpt.training.state import capture
from mpt.training.trainer import Trainer
from mpt.worker.context import Phase


class Keeper:
    """All workers call it alike, and rank 0 writes."""

    def __init__(self, trainer: Trainer) -> None:
        job = trainer.job
        self._trainer, self._folder = trainer, RunFolder(job.run_dir)
        self._best = job.config.checkpoint.best
        self._keeping = job.keep and not job.check
        self._saver: Saver | None = None
        self._missed_metric = False
        self._frozen_marks = _marks(trainer) if self._keeping and trainer.group.rank == 0 else {}
        if self._keeping and trainer.group.rank == 0:
            metric = self._best.metric if self._best else None
            keep, on_saved = job.config.checkpoint.keep, trainer.stepper.mail.send
            self._saver = Saver(
                self._folder.checkpoints, keep, self._best.mode if self._best else "min", on_saved, metric
            )

    def set_aside(self, step: int) -> None:
        """Training goes on past an earlier end, whose weights are then no longer the final ones."""
        for path in (self._folder.model, self._folder.ema) if self._saver else ():
            if path.exists():
                path.replace(path.with_stem(f"{path.stem}-step-{step}"))

    def close(self) -> None:
        """Let a checkpoint on its way reach the disk, whatever has ended the run."""
        if self._saver:
            with contextlib.suppress(MptError):
                self._saver.wait()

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
                self._wait(self._saver)  # so that two copies of the state are never held at once
            self._notice_moved_weights()
            snapshot = capture(self._trainer, step, validated, score)
            if self._saver and snapshot:
                self._saver.save(snapshot)
        return due

    def finish(self, final: bool) -> None:
        """Wait for the last checkpoint, and write the weights if they are `final`."""
        if not self._saver:
            return
        self._trainer.stepper.life.beat(Phase.EXEMPT)
        self._saver.wait()
        if final:
            trainer = self._trainer
            write_tensors(self._folder.model, self._whole(trainer.stepper.replica.masters.storage.weights))
            if trainer.ema:
                write_tensors(self._folder.ema, self._whole(trainer.ema.average))

    def _whole(self, flat: Tensor) -> dict[str, Tensor]:
        weights = self._trainer.stepper.replica.named_weights(flat)
        materials = self._trainer.materials
        if materials.built.adapter_only or not materials.frozen_sha256:
            return weights
        frozen = read_frozen(self._folder, materials.frozen_sha256)
        return {
            n: t.float() if t.is_floating_point() and t.itemsize < 4 else t for n, t in frozen.items()
        } | weights

    def _notice_moved_weights(self) -> None:
        """A step may update frozen weights itself, as a teacher's are. Those go into checkpoints too."""
        if not self._frozen_marks:
            return
        stepper = self._trainer.stepper
        moved = {name for name, mark in _marks(self._trainer).items() if mark != self._frozen_marks[name]}
        if new := sorted(moved - stepper.replica.moved):
            stepper.replica.moved.update(new)
            message = (
                f"The step changes {len(new)} weights that have no gradient, such as {new[0]}. Each worker "
                "keeps its own, in its own precision unless precision.fp32_modules names them. "
                "Rank 0's are saved."
            )
            stepper.mail.announce(Note(severity="warning", code="frozen-moved", message=message))

    def _wait(self, saver: Saver) -> None:
        life = self._trainer.stepper.life
        life.beat(Phase.EXEMPT)  # a slow disk is not a hang
        saver.wait()
        life.beat(Phase.WAITING)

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


def _marks(trainer: Trainer) -> dict[str, str]:
    if trainer.materials.built.adapter_only:
        return {}
    frozen = frozen_weights(trainer.stepper.replica.module)
    # As text, so that NaN equals itself.
    return {name: repr(tensor.detach().sum(dtype=torch.float32).item()) for name, tensor in frozen.items()}

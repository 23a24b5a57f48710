"""What the loop does between rounds, with the combined model on every worker."""

import math
import time
from collections.abc import Callable

import numpy as np

from mpt.distributed.post import Post
from mpt.runs.events import Validated
from mpt.training.agenda import Agenda, Due
from mpt.training.columns import SECONDS, USED
from mpt.training.keeper import Keeper
from mpt.training.trainer import Trainer
from mpt.training.validation import Validator
from mpt.worker.context import Phase
from mpt.worker.job import Outcome


class Pauses:
    def __init__(self, trainer: Trainer, agenda: Agenda, flush: Callable[[], None]) -> None:
        self.keeper = Keeper(trainer)
        self._trainer, self._agenda, self._flush = trainer, agenda, flush
        stepper = trainer.stepper
        self.validator = Validator(
            trainer.job, trainer.group, stepper.life, stepper.replica, trainer.materials.data.val, trainer.ema
        )

    def take(self, step: int, due: Due) -> Outcome | None:
        """Do what is due, and say how the run ends, if it does."""
        trainer, totals, life = self._trainer, self._trainer.ledger.totals, self._trainer.stepper.life
        life.beat(Phase.WAITING)
        self._catch_up()
        metrics: dict[str, float] | None = {}
        if due.validate:
            start = time.perf_counter()
            metrics = None if due.signal or due.diverged else self._validate(step)
            totals.validation_seconds += time.perf_counter() - start
            life.beat(Phase.WAITING)
            if metrics is None:
                due.signal = max(trainer.group.gather(life.stop_signal))
        outcome = self._outcome(step, due)
        start = time.perf_counter()
        if self.keeper.offer(
            step, metrics or {}, due=due.save or bool(outcome), validated=metrics is not None
        ):
            self._agenda.checkpoint.restart()
        if outcome:
            self.keeper.finish(final=outcome.reason in ("completed", "diverged"))
        # So that rank 0's pause is not taken for waiting in the next step.
        trainer.group.barrier()
        totals.checkpoint_seconds += time.perf_counter() - start
        life.beat(Phase.WORKING)
        self._flush()
        return outcome

    def _catch_up(self) -> None:
        """Bring rank 0 the mail and the seconds that no post has carried yet."""
        trainer, post = self._trainer, Post(USED)
        clock, weights = trainer.stepper.clock, trainer.stepper.replica.masters.storage.weights
        clock.resolve()
        clock.tell(post)
        trainer.ledger.add_seconds(np.array([trainer.group.gather(post.row[SECONDS])]))
        self._flush()
        trainer.stepper.mail.deliver()
        unlike = len({result.plan.hardware for result in trainer.results}) > 1
        if unlike or trainer.job.config.optimizer.target or any(r.writes_weights for r in trainer.results):
            # Unlike devices round an update differently, and users' code may draw or write its own values.
            trainer.group.overwrite(weights)
            trainer.stepper.replica.masters.refresh()

    def _validate(self, step: int) -> dict[str, float] | None:
        trainer = self._trainer
        if trainer.ema and trainer.policy.own_state:
            trainer.group.overwrite(trainer.ema.average)
        metrics = self.validator.validate()
        if metrics:
            known = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            seconds = trainer.ledger.totals.train_seconds
            trainer.stepper.mail.announce(Validated(step=step, seconds=seconds, metrics=known))
        if metrics is not None and trainer.job.config.preview:
            trainer.stepper.mail.announce(*self.validator.preview(step))
            trainer.stepper.life.beat(Phase.WAITING)
            trainer.group.barrier()
        self._agenda.validation.restart()
        return metrics

    def _outcome(self, step: int, due: Due) -> Outcome | None:
        if due.diverged:
            most = self._trainer.job.config.precision.max_skipped_steps
            message = (
                f"Training diverged: {most} steps in a row were not finite, up to step {step}. "
                "The last good weights are kept."
            )
            return Outcome(reason="diverged", message=message)
        if due.signal:
            return Outcome(reason="signal", signal=due.signal)
        if step == self._agenda.total_steps:
            return Outcome(reason="completed")
        return Outcome(reason="max_time") if due.out_of_time else None

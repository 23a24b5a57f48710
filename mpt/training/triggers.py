"""When the loop stops stepping in order to validate, save, write events or end the run."""

import time
from dataclasses import dataclass

from mpt.config.intervals import Interval
from mpt.distributed.step_stats import REQUESTS, Column, StepStats
from mpt.engine.rounds import RoundResult
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, Outcome


class IntervalTrigger:
    """An interval in steps, which all workers can count, or in time, which rank 0 alone watches."""

    def __init__(self, interval: Interval | None, steps_per_epoch: int | None, total_steps: int) -> None:
        self._steps = interval.steps(steps_per_epoch, total_steps) if interval else None
        self._seconds = interval.seconds if interval else None
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def next_after(self, step: int) -> int | None:
        return (step // self._steps + 1) * self._steps if self._steps else None

    def falls_on(self, step: int) -> bool:
        return bool(self._steps and step % self._steps == 0)

    def has_elapsed(self) -> bool:
        if self._seconds is None or time.monotonic() - self._since < self._seconds:
            return False
        self.restart()
        return True


@dataclass
class Due:
    signal: int = 0
    save: bool = False
    validate: bool = False
    out_of_time: bool = False
    diverged: bool = False


class Triggers:
    """A worker's request goes into its step statistics, and counts once everybody has read it."""

    def __init__(
        self, job: Job, context: WorkerContext, rank: int, steps_per_epoch: int | None, total: int
    ) -> None:
        config, self.total_steps = job.config, total
        self._validation = IntervalTrigger(config.train.eval_every, steps_per_epoch, total)
        self._checkpoint = IntervalTrigger(config.checkpoint.every, steps_per_epoch, total)
        self._context, self._watches_time = context, rank == 0
        max_time = config.train.max_time
        self._deadline = (job.began_at or job.launched_at) + max_time if max_time else None
        self._max_skipped = config.precision.max_skipped_steps
        self._due: Due | None = None

    def next_step(self, step: int) -> int:
        """The next step at which a trigger is sure to fire."""
        intervals = self._validation, self._checkpoint
        return min(
            self.total_steps, *(interval.next_after(step) or self.total_steps for interval in intervals)
        )

    def request(self, stats: StepStats) -> None:
        row = stats.row
        row[Column.SIGNAL] = self._context.stop_signal
        row[Column.SAVE] += self._context.take_save_request()
        if self._watches_time:
            row[Column.SAVE] += self._checkpoint.has_elapsed()
            row[Column.VALIDATE] += self._validation.has_elapsed()
            row[Column.OUT_OF_TIME] = self._deadline is not None and time.time() >= self._deadline

    def observe(self, result: RoundResult) -> None:
        table, diverged = result.table, result.non_finite_streak >= self._max_skipped
        if diverged or table[:, REQUESTS].any():
            asked = table[:, REQUESTS].max(axis=0)
            due = self._due = self._due or Due()
            due.signal = due.signal or int(asked[Column.SIGNAL])
            due.save |= bool(asked[Column.SAVE])
            due.validate |= bool(asked[Column.VALIDATE])
            due.out_of_time |= bool(asked[Column.OUT_OF_TIME])
            due.diverged |= diverged

    def fire_at(self, step: int) -> bool:
        return self._due is not None or step == self.next_step(step - 1)

    def take(self, step: int) -> Due:
        due, self._due = self._due or Due(), None
        due.validate |= self._validation.falls_on(step) or step == self.total_steps
        due.save |= self._checkpoint.falls_on(step) or step == self.total_steps
        return due

    def validated(self) -> None:
        self._validation.restart()

    def saved(self) -> None:
        self._checkpoint.restart()

    def outcome(self, step: int, due: Due) -> Outcome | None:
        """How the run ends at this step, if it does."""
        if due.diverged:
            message = (
                f"Training diverged: {self._max_skipped} steps in a row were not finite, up to step {step}. "
                "The last good weights are kept."
            )
            return Outcome(reason="diverged", message=message)
        if due.signal:
            return Outcome(reason="signal", signal=due.signal)
        if step == self.total_steps:
            return Outcome(reason="completed")
        return Outcome(reason="max_time") if due.out_of_time else None

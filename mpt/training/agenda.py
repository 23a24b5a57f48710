"""When the loop pauses: to validate, to save, to deliver mail, or to stop."""

import time
from dataclasses import dataclass

import numpy as np

from mpt.config import Config
from mpt.config.intervals import Interval
from mpt.distributed.post import Post
from mpt.training.columns import REQUESTS, Column
from mpt.worker.context import WorkerContext


class Cadence:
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

    def rings(self) -> bool:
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
    mail: bool = False
    diverged: bool = False


class Agenda:
    """A worker's request goes into its post, and counts once everybody has read it."""

    def __init__(
        self,
        config: Config,
        life: WorkerContext,
        leader: bool,
        began_at: float,
        steps_per_epoch: int | None,
        total: int,
    ) -> None:
        self.total_steps = total
        self.validation = Cadence(config.train.eval_every, steps_per_epoch, total)
        self.checkpoint = Cadence(config.checkpoint.every, steps_per_epoch, total)
        self._life, self._leader = life, leader
        self._deadline = began_at + config.train.max_time if config.train.max_time else None
        self._most_stuck = config.precision.max_skipped_steps
        self._due: Due | None = None

    def limit(self, step: int) -> int:
        """The next step at which the loop is sure to pause."""
        cadences = self.validation, self.checkpoint
        return min(self.total_steps, *(cadence.next_after(step) or self.total_steps for cadence in cadences))

    def ask(self, post: Post) -> None:
        row = post.row
        row[Column.SIGNAL] = self._life.stop_signal
        row[Column.SAVE] += self._life.take_save_request()
        if self._leader:
            row[Column.SAVE] += self.checkpoint.rings()
            row[Column.VALIDATE] += self.validation.rings()
            row[Column.OUT_OF_TIME] = self._deadline is not None and time.time() >= self._deadline

    def hear(self, table: np.ndarray, stuck: int) -> None:
        diverged = stuck >= self._most_stuck
        if diverged or table[:, REQUESTS].any():
            asked = table[:, REQUESTS].max(axis=0)
            due = self._due = self._due or Due()
            due.signal = due.signal or int(asked[Column.SIGNAL])
            due.save |= bool(asked[Column.SAVE])
            due.validate |= bool(asked[Column.VALIDATE])
            due.out_of_time |= bool(asked[Column.OUT_OF_TIME])
            due.mail |= bool(asked[Column.MAIL])
            due.diverged |= diverged

    def pauses_at(self, step: int) -> bool:
        return self._due is not None or step == self.limit(step - 1)

    def take(self, step: int) -> Due:
        due, self._due = self._due or Due(), None
        due.validate |= self.validation.falls_on(step) or step == self.total_steps
        due.save |= self.checkpoint.falls_on(step) or step == self.total_steps
        return due

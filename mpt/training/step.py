"""One optimizer step: scale, backward, sum, check, clip, update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mpt.config import Config
from mpt.distributed.link import Link, Summed
from mpt.distributed.post import Post
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.precision.scaler import LossScaler
from mpt.training.backward import Accumulator
from mpt.training.clock import Clock
from mpt.training.columns import STEP, USED, Column
from mpt.training.mail import Mail
from mpt.training.optimizer import Optimizer, Update
from mpt.training.replica import Replica
from mpt.training.rounds import Task
from mpt.worker.context import Phase, WorkerContext


@dataclass(frozen=True)
class Stepped:
    table: np.ndarray
    grad_norm: float
    applied: bool
    skipped: bool  # for not being finite. A step with no weight at all is neither


@dataclass
class Stepper:
    """All workers on `link` take the step together. On a link to nobody, it is this worker's own.

    `scaler` is there when any worker on the link runs fp16, and all of them keep it in step.
    """

    config: Config
    replica: Replica
    accumulator: Accumulator
    link: Link
    optimizer: Optimizer
    scaler: LossScaler | None
    doctor: OverflowDebugger
    clock: Clock
    mail: Mail
    life: WorkerContext
    stuck: int = 0  # non-finite steps in a row

    def step(
        self,
        step: int,
        tasks: Sequence[Task],
        samples: int,
        multiplier: float,
        post: Post,
        sign: Callable[[Post], None],
    ) -> Stepped:
        """`samples` are those of all workers on the link. `sign` completes the post just before it goes."""
        replica = self.replica
        scale = self.scaler.loss_scale if self.scaler and replica.precision.name == "fp16" else 1.0
        # A lone CPU worker leaves its gradients where autograd put them, which saves a copy.
        loose = self.link.alone and self.link.payload.is_cpu
        replica.buffers.keep()
        while True:
            self.accumulator.run(tasks, post, scale, samples, loose)
            sign(post)
            summed = self._sum(post, sum(len(task.indices) for task in tasks), loose)
            totals = summed.table[:, :USED].sum(axis=0)
            if not totals[Column.RETRY]:
                break
            replica.buffers.roll_back()
            post.clear(STEP)

        divisor = float(totals[Column.WEIGHT]) / self.accumulator.unit
        norm = math.sqrt(summed.squares) / divisor if divisor else 0.0
        finite = math.isfinite(norm) and math.isfinite(totals[Column.LOSS])
        applied = finite and divisor != 0
        if applied:
            self._update(summed.table, multiplier, divisor, norm, loose)
            if replica.buffers.size and not self.link.alone:
                replica.buffers.write(self.link.buffers, samples)
        else:
            replica.buffers.roll_back()
        if divisor:
            self.stuck = 0 if finite else self.stuck + 1
            if self.scaler:
                peak = float(summed.table[:, Column.PEAK].max())
                self.scaler.record(not finite, peak if self.scaler.watches_peak and peak else None)
            with replica.masters.paused():
                self.mail.send(*self.doctor.after_step(step, scale, finite, self.accumulator.passes))
        return Stepped(summed.table, norm, applied, not finite)

    def _sum(self, post: Post, own_samples: int, loose: bool) -> Summed:
        link, buffers = self.link, self.replica.buffers
        if buffers.size and not link.alone:
            if own_samples:
                torch.mul(buffers.read(), own_samples, out=link.buffers)
            else:
                link.buffers.zero_()
        gradients = (
            [g for g in self.replica.masters.gradients() if g is not None] if loose else [link.payload]
        )
        self.life.beat(Phase.WORKING if link.alone else Phase.WAITING)
        summed = link.sum(post, gradients)
        self.life.beat(Phase.WORKING)
        if link.alone:
            self.clock.work(Column.OPTIMIZER)
        else:
            self.clock.lap(Column.LINK)
        self.clock.resolve()
        return summed

    def _update(self, table: np.ndarray, multiplier: float, divisor: float, norm: float, loose: bool) -> None:
        masters, train, link = self.replica.masters, self.config.train, self.link
        gradients = masters.gradients() if loose else None
        if train.max_grad_norm is not None:
            # The kernel divides by this anyway, so clipping costs no pass of its own.
            divisor *= max(1.0, (norm + 1e-6) / train.max_grad_norm)
        if train.clip_value is not None:
            for gradient in gradients or [link.payload[link.span]]:
                if gradient is not None:
                    gradient.clamp_(-train.clip_value * divisor, train.clip_value * divisor)
        self.optimizer.step(
            Update(table[:, USED:].max(axis=0) > 0, multiplier, divisor, link.span, gradients)
        )
        self.clock.work(Column.OPTIMIZER)
        if not link.alone:
            self.life.beat(Phase.WAITING)
            link.release()
            self.life.beat(Phase.WORKING)
            self.clock.lap(Column.LINK)
        masters.refresh()

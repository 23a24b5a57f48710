"""What happens in a round: one step of all workers together, or steps of each alone and then an average."""

import math
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, Protocol

import numpy as np

from mpt.distributed.averaging import Averager
from mpt.distributed.post import Post
from mpt.precision.scale_rule import ScalerStatistics
from mpt.training.columns import MEANS, SCALER, USED, Column
from mpt.training.rounds import Round, Synced
from mpt.training.schedule import Schedule
from mpt.training.step import Stepper
from mpt.worker.context import Phase

Sign = Callable[[Post], None]
Statistics = dict[str, float]


class Policy(Protocol):
    own_state: bool  # each worker has its own optimizer state and scaler

    def run(self, planned: Round, sign: Sign) -> list[Synced]:
        """Train on the round. Returns the rounds whose syncs have ended since the last call."""

    def settle(self) -> list[Synced]:
        """End any sync still going, and leave the combined model on every worker."""

    def scalers(self) -> tuple[Statistics | None, list[Statistics | None]]:
        """The run's scaler statistics, and each worker's where it has its own."""

    def close(self) -> None: ...


class Lockstep:
    """Gradients are summed, so the step equals one device's on all of the round's samples."""

    own_state = False

    def __init__(self, stepper: Stepper, schedule: Schedule) -> None:
        self._stepper, self._schedule = stepper, schedule
        self._width = USED + len(stepper.replica.masters.parameters())

    def run(self, planned: Round, sign: Sign) -> list[Synced]:
        stepper = self._stepper
        stepper.link.deal(planned.samples)
        multiplier = self._schedule(planned.start)
        done = stepper.step(
            planned.stop, planned.tasks, sum(planned.samples), multiplier, Post(self._width), sign
        )
        skipped = planned.stop - planned.start if done.skipped else 0
        scale = stepper.scaler.loss_scale if stepper.scaler else None
        return [
            Synced(
                planned, done.table, multiplier, done.grad_norm, done.applied, skipped, stepper.stuck, scale
            )
        ]

    def settle(self) -> list[Synced]:
        return []

    def scalers(self) -> tuple[Statistics | None, list[Statistics | None]]:
        scaler = self._stepper.scaler
        return (asdict(scaler.statistics) if scaler else None), []

    def close(self) -> None:
        self._stepper.link.close()


class LocalSteps:
    """Each worker steps alone, with its own optimizer and scaler. Weights are averaged by work."""

    own_state = True

    def __init__(self, stepper: Stepper, schedule: Schedule, averager: Averager) -> None:
        self._stepper, self._schedule, self._averager = stepper, schedule, averager
        self._width = USED + len(stepper.replica.masters.parameters())
        self._in_flight: Round | None = None
        self._work = 0.0  # since the last full average
        self._table = np.zeros((0, USED))

    def run(self, planned: Round, sign: Sign) -> list[Synced]:
        post = self._train(planned)
        sign(post)
        return self._sync(planned, post)

    def settle(self) -> list[Synced]:
        if self._in_flight is None:
            return []
        post = Post(USED)
        post.row[Column.WORK] = self._work
        return self._sync(None, post)

    def scalers(self) -> tuple[Statistics | None, list[Statistics | None]]:
        names = [field.name for field in fields(ScalerStatistics)]
        each: list[Any] = [
            {
                name: value if name == "loss_scale" else int(value)
                for name, value in zip(names, row, strict=True)
            }
            if any(row)
            else None
            for row in self._table[:, SCALER].tolist()
        ]
        present = [own for own in each if own]
        if not present:
            return None, each
        lowest = min(present, key=lambda own: own["loss_scale"])
        counts = {name: sum(own[name] for own in present) for name in names}
        return {**counts, "loss_scale": lowest["loss_scale"]}, each

    def close(self) -> None:
        self._averager.close()

    def _train(self, planned: Round) -> Post:
        stepper, post = self._stepper, Post(USED)
        row = post.row
        for task in planned.tasks:
            samples, multiplier = len(task.indices), self._schedule(task.step)
            done = stepper.step(task.step + 1, [task], samples, multiplier, Post(self._width), _unsigned)
            row[Column.SKIPPED] += done.skipped
            if math.isfinite(done.table[0, Column.LOSS]):
                row[MEANS] += done.table[0, MEANS]
            if done.applied:
                row[Column.WORK] += samples
                row[Column.UPDATES] += 1
                row[Column.NORM] += done.grad_norm
        row[Column.STUCK] = stepper.stuck
        row[Column.DRIFT] = self._averager.drift
        row[Column.TRANSFER] = self._averager.transfer_seconds
        if stepper.scaler:
            row[SCALER] = list(vars(stepper.scaler.statistics).values())
        self._work += row[Column.WORK]
        stepper.clock.lap(Column.OPTIMIZER)
        stepper.clock.resolve()
        return post

    def _sync(self, planned: Round | None, post: Post) -> list[Synced]:
        stepper, ended = self._stepper, []
        stepper.life.beat(Phase.WAITING)
        if self._in_flight:
            ended.append(self._read(self._in_flight, self._averager.receive()))
        self._in_flight = planned if planned and planned.overlap else None
        if self._in_flight:
            self._averager.send(post)
        else:
            table, self._work = self._averager.average(post), 0.0
            ended += [self._read(planned, table)] if planned else []
        stepper.life.beat(Phase.WORKING)
        stepper.replica.masters.refresh()
        stepper.clock.lap(Column.LINK)
        return ended

    def _read(self, planned: Round, table: np.ndarray) -> Synced:
        self._table = table
        totals = table.sum(axis=0)
        batches = totals if planned.whole else table.max(axis=0)
        scales = table[:, Column.SCALER]
        return Synced(
            planned,
            table,
            multiplier=self._schedule(planned.stop - 1),
            grad_norm=totals[Column.NORM] / totals[Column.UPDATES] if totals[Column.UPDATES] else math.nan,
            updates=int(batches[Column.UPDATES]),
            skipped=int(batches[Column.SKIPPED]),
            stuck=int(table[:, Column.STUCK].max()),
            scale=float(scales[scales > 0].min()) if scales.any() else None,
        )


def _unsigned(post: Post) -> None:
    """A local step's post goes to nobody."""

"""What the sharded states have in common: each worker holds part of the gradients, and updates that part."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, Reducer, sum_of_squares
from mpt.distributed.step_stats import USED, Column, StepStats
from mpt.engine.clock import Clock
from mpt.optim.ema import MovingAverage


class ShardedState(ABC):
    """`reducer` carries what is not sharded: the statistics and the model's buffers."""

    divides_update = True
    forwards_together = False
    passes_are_shared = False
    _averages: Sequence[MovingAverage]  # of this worker's part of the weights

    def __init__(self, group: Group, reducer: Reducer, buffers: LiveBuffers, clock: Clock) -> None:
        self._group, self._reducer, self._buffers, self._clock = group, reducer, buffers, clock
        self.transport, self.unit = reducer.name, 1.0
        self._loaded = 0.0  # by all workers, in this step
        self._passes_owed = 0

    def begin_step(self, shares: Sequence[int]) -> None:
        self.unit = sum(shares)
        self._buffers.save()

    def agree_on_passes(self, own: int) -> int:
        self._clock.lap(Column.DATA)
        with self._clock.syncing():
            self._passes_owed = max(1, *self._group.gather_integers(own))
        return self._passes_owed

    def discard_step(self) -> None:
        self._buffers.roll_back()

    def update_ema(self, updates: int) -> None:
        for average in self._averages:
            average.update(updates)

    def ema_updates(self) -> int | None:
        return self._averages[0].updates if self._averages else None

    def realign(self) -> None:  # noqa: B027
        """Each weight has one owner, so there are no copies that could drift."""

    @contextlib.contextmanager
    def evaluating(self, ema: bool) -> Iterator[None]:
        self._buffers.save()
        if ema:
            self._swap_in_average()
        with self._running_alone():
            yield
        if ema:
            self._swap_in_average()
        self._buffers.roll_back()

    @abstractmethod
    def _running_alone(self) -> contextlib.AbstractContextManager[None]:
        """Let each worker run the model as often as it likes."""

    def _swap_in_average(self) -> None:
        for average in self._averages:
            average.swap()

    def _exchange(
        self, stats: StepStats, gradients: Sequence[Tensor], used: np.ndarray, peak: Tensor | None
    ) -> Reduced:
        """Share the statistics, with the norm of `gradients`, this worker's part of the sum."""
        stats.row[USED:] = used
        if peak is not None:
            stats.add(Column.PEAK, peak)
        stats.add(Column.SQUARES, sum_of_squares(gradients))
        self._buffers.read_weighted(stats.row[Column.LOADED], self._reducer.buffers)
        self._clock.work(Column.OPTIMIZER)
        with self._clock.syncing():
            table = self._reducer.reduce(stats).table
        self._clock.resolve()
        self._loaded = float(table[:, Column.LOADED].sum())
        return Reduced(table, float(table[:, Column.SQUARES].sum()))

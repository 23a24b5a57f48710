"""The state of workers that each hold the whole model and sum their gradients, as DDP does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, Reducer
from mpt.distributed.shared_reducer import SharedReduceScatter
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.state.local import LocalState, Trainables
from mpt.optim.base import Update
from mpt.optim.flat import FlatOptimizer


class ReplicatedState(LocalState):
    """Gradients accumulate in the reducer's payload, and every worker applies the same update."""

    def __init__(
        self, group: Group, trainables: Trainables, buffers: LiveBuffers, clock: Clock, reducer: Reducer
    ) -> None:
        super().__init__(group, trainables, buffers, clock)
        self._reducer, self.transport = reducer, reducer.name
        self._gradients = self._layout.views(reducer.payload)
        self._loaded = 0.0  # by all workers, in this step

    def begin_step(self, shares: Sequence[int]) -> None:
        super().begin_step(shares)
        self._reducer.divide_work(shares)

    def reduce(self, stats: StepStats) -> Reduced:
        arrived = self._describe_gradients(stats)
        if unused := [view for view, own in zip(self._gradients, arrived, strict=True) if own is None]:
            torch._foreach_zero_(unused)
        stats.row[Column.RETRY] += self._reducer.needs_retry
        self._buffers.read_weighted(stats.row[Column.LOADED], self._reducer.buffers)
        with self._clock.syncing():
            reduced = self._reducer.reduce(stats, with_norm=True)
        self._clock.resolve()
        self._loaded = float(reduced.table[:, Column.LOADED].sum())
        return reduced

    def apply(self, update: Update, limit: float | None) -> None:
        self._step_optimizer(update, limit)
        self._masters.refresh()
        self._buffers.write(self._reducer.buffers, self._loaded)

    def close(self) -> None:
        super().close()
        self._reducer.close()

    def _expect(self, weight: Tensor | float, scale: float, last: bool) -> None:
        self._masters.expect(weight / (self.unit * scale), on_fold=self._reducer.mark_ready if last else None)

    def _step_optimizer(self, update: Update, limit: float | None) -> None:
        if limit is not None:
            self._reducer.payload.clamp_(-limit, limit)
        self._optimizer.step_flat(update, self._reducer.payload)
        self._clock.work(Column.OPTIMIZER)


class SharedMemoryState(ReplicatedState):
    """CPU workers share one copy of the weights and optimizer state, and each updates the span it summed."""

    divides_update = True
    _reducer: SharedReduceScatter
    _optimizer: FlatOptimizer

    def _step_optimizer(self, update: Update, limit: float | None) -> None:
        gradients, span = self._reducer.payload, self._reducer.span
        if limit is not None:
            gradients[span].clamp_(-limit, limit)
        self._optimizer.step_flat(update, gradients, span)
        self._clock.work(Column.OPTIMIZER)
        with self._clock.syncing():
            self._reducer.barrier()

"""Warnings that arise as training goes on: overflows, el-che's windows, and what the workers add."""

from collections import deque

from mpt.data.loading.order import SampleOrder
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.step_stats import Column
from mpt.engine.rounds import RoundResult
from mpt.precision.overflows import OverflowCounter
from mpt.runs.events import Note
from mpt.training.monitoring.speedup import SpeedupEstimate


class RunMonitor:
    def __init__(
        self,
        order: SampleOrder,
        windowed: bool,
        local_steps: bool,
        speedup: SpeedupEstimate,
        events: EventQueue,
    ) -> None:
        self._events, self._order, self._batch_size = events, order, order.batch_size
        self._windowed, self._local, self._speedup = windowed, local_steps, speedup
        self._windows: deque[tuple[float, float]] = deque(maxlen=3)
        self._seconds = 0.0
        self._warned_batch = 0
        self._overlapping = False
        self._overflows = OverflowCounter()

    def window(self) -> dict[str, float]:
        """Under el-che, the samples between two syncs, and those behind one optimizer step."""
        if not self._windows:
            return {}
        samples, batch = max(self._windows)  # since an epoch's end cuts a window short
        return {"window_samples": samples, "effective_batch": batch}

    def add_seconds(self, seconds: float) -> None:
        self._seconds += seconds

    def observe(self, result: RoundResult) -> None:
        self._events.announce(*self._speedup.observe(result, self._seconds))
        self._seconds = 0.0
        if result.scale:
            self._count_overflows(result)
        if self._windowed:
            self._watch_window(result)

    def conclude(self) -> None:
        self._events.announce(*self._speedup.conclude())

    def _count_overflows(self, result: RoundResult) -> None:
        start, stop = result.round.start, result.round.stop
        for number in range(stop - start):
            self._overflows.record(number < result.skipped)
        if stop == self._order.epoch_end(start) and (warning := self._overflows.end_epoch().warning):
            message = f"Epoch {self._order.epoch(start) + 1}: {warning}"
            self._events.announce(
                Note(severity="warning", code="epoch-overflows", message=message, step=stop)
            )

    def _watch_window(self, result: RoundResult) -> None:
        samples, step = sum(result.round.samples), result.round.stop
        steps = result.table[:, Column.UPDATES : Column.SKIPPED + 1].sum() if self._local else 1
        self._windows.append((samples, samples / max(1, float(steps))))
        if not self._local and samples >= 2 * self._warned_batch:
            self._warned_batch = samples
            message = (
                f"average: gradients takes one optimizer step a window: the effective batch is {samples} "
                f"samples, where train.batch_size is {self._batch_size}. The learning rate is not adjusted."
            )
            fix = "distributed.el_che.average=weights"
            self._events.announce(
                Note(severity="warning", code="effective-batch", message=message, fix=fix, step=step)
            )
        if result.round.overlap and not self._overlapping:
            self._overlapping = True
            message = "Each sync now runs behind the next window, and its average is applied a window late."
            self._events.announce(Note(severity="info", code="overlap", message=message, step=step))

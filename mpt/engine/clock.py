"""Timing the parts of a step, and telling the launcher's watchdog that they make progress."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mpt.devices.local import Device, device_for
from mpt.distributed.step_stats import Column, StepStats
from mpt.worker.context import Phase

Beat = Callable[[Phase], None]


class Clock:
    """Charges the time since the last lap to a column, and rehearses a slower device by sleeping."""

    def __init__(self, slowdown: float, beat: Beat) -> None:
        self._slowdown, self._beat = slowdown, beat
        self._due: dict[Column, float] = {}
        self._overslept = 0.0
        self.restart()

    def restart(self) -> None:
        """Leave the time since the last lap uncounted."""
        self._last = time.perf_counter()

    def lap(self, column: Column) -> None:
        now = time.perf_counter()
        self._credit(column, now - self._last)
        self._last = now

    def work(self, column: Column) -> None:
        """End a lap that a slower device would have spent longer on."""
        if self._slowdown > 1:
            self._finish_work()
            start = time.perf_counter()
            owed = (self._slowdown - 1) * (start - self._last) - self._overslept
            time.sleep(max(owed, 0.0))
            self._overslept = min(time.perf_counter() - start - owed, 0.001)
        self.lap(column)
        self._beat(Phase.WORKING)

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Time a wait for the other workers, during which a hang is not this worker's fault."""
        self._beat(Phase.WAITING)
        yield
        self._beat(Phase.WORKING)
        self.lap(Column.SYNC)

    def count(self, column: Column, amount: float) -> None:
        """Note work done, to be reported together with its seconds."""
        self._credit(column, amount)

    def resolve(self) -> None:
        """Call when the device is idle anyway: laps so far become known."""

    def report(self, stats: StepStats) -> None:
        """Move the seconds and counts that are known so far into `stats`."""
        for column, amount in self._due.items():
            stats.row[column] += amount
        self._due.clear()

    def _credit(self, column: Column, amount: float) -> None:
        self._due[column] = self._due.get(column, 0.0) + amount

    def _finish_work(self) -> None:
        pass


class EventClock(Clock):
    """Laps are a device's events, so timing never stalls the stream. They are read after the read-back."""

    def __init__(self, device: Device, slowdown: float, beat: Beat) -> None:
        self._device = device
        self._laps: list[tuple[Column, Any, Any]] = []
        self._counts: list[tuple[Column, float]] = []
        super().__init__(slowdown, beat)

    def restart(self) -> None:
        super().restart()
        self._event = self._device.record_event()

    def lap(self, column: Column) -> None:
        start = self._event
        self.restart()
        self._laps.append((column, start, self._event))

    def count(self, column: Column, amount: float) -> None:
        self._counts.append((column, amount))

    def resolve(self) -> None:
        self._event.synchronize()
        for column, start, end in self._laps:
            self._credit(column, start.elapsed_time(end) / 1000)
        for column, amount in self._counts:
            self._credit(column, amount)
        self._laps.clear()
        self._counts.clear()

    def _finish_work(self) -> None:
        self._device.current_stream().synchronize()


def clock_for(device: torch.device, slowdown: float = 1.0, beat: Beat = lambda phase: None) -> Clock:
    own = device_for(device)
    return Clock(slowdown, beat) if own.record_event() is None else EventClock(own, slowdown, beat)

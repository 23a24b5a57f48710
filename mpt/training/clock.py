"""Where a worker's time goes."""

import time
from typing import Any

import torch

from mpt.distributed.post import Post
from mpt.training.columns import Column


class Clock:
    """Charges the time since the last lap to a column, and rehearses a slower device by sleeping."""

    def __init__(self, slowdown: float = 1.0) -> None:
        self._slowdown = slowdown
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

    def count(self, column: Column, amount: float) -> None:
        """Note work done, to be told together with its seconds."""
        self._credit(column, amount)

    def resolve(self) -> None:
        """Call when the device is idle anyway: laps so far become known."""

    def tell(self, post: Post) -> None:
        for column, amount in self._due.items():
            post.row[column] += amount
        self._due.clear()

    def _credit(self, column: Column, amount: float) -> None:
        self._due[column] = self._due.get(column, 0.0) + amount

    def _finish_work(self) -> None:
        pass


class CudaClock(Clock):
    """Laps are CUDA events, so timing never stalls the stream. They are read after the step's read-back."""

    def __init__(self, slowdown: float = 1.0) -> None:
        self._laps: list[tuple[Column, Any, Any]] = []
        self._counts: list[tuple[Column, float]] = []
        super().__init__(slowdown)

    def restart(self) -> None:
        super().restart()
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record()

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
        torch.cuda.current_stream().synchronize()


def clock_for(device: torch.device, slowdown: float = 1.0) -> Clock:
    return CudaClock(slowdown) if device.type == "cuda" else Clock(slowdown)

"""Giving each worker the next trial as it comes free."""

import signal
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from mpt.config import Config, Worker
from mpt.launch.placement import place_workers

# No worker waits for a task that has already run this many times as long as its worker usually takes.
OVERDUE = 1.5


class Task(Protocol):
    def start(self, worker: Worker) -> None: ...

    def poll(self) -> bool:
        """Whether it has ended."""

    def send_signal(self, number: int) -> None: ...


def sweep_workers(config: Config) -> list[Worker]:
    """The config's workers, each with its device and its part of the cores decided."""
    specs, listed = place_workers(config), config.distributed.workers
    entries = listed if isinstance(listed, list) else [Worker.model_validate(spec.device) for spec in specs]
    return [
        entry.model_copy(update={"device": spec.device, "threads": spec.threads})
        for entry, spec in zip(entries, specs, strict=True)
    ]


class Scheduler:
    """Gives a free worker the next task, unless faster workers would finish all that are left sooner."""

    def __init__(
        self, tasks: Sequence[Task], workers: Sequence[Worker], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._waiting, self._workers, self._clock = list(tasks), workers, clock
        self._running: dict[int, Task] = {}
        self._started: dict[int, float] = {}
        self._durations: dict[int, list[float]] = {}

    def advance(self) -> bool:
        """Start a waiting task on each free worker. Returns whether any task is still running."""
        now = self._clock()
        for index in [index for index, task in self._running.items() if task.poll()]:
            del self._running[index]
            self._durations.setdefault(index, []).append(now - self._started.pop(index))
        for index, worker in enumerate(self._workers):
            if index not in self._running and len(self._waiting) > self._finished_sooner(index, now):
                self._running[index], self._started[index] = self._waiting.pop(0), now
                self._running[index].start(worker)
        return bool(self._running)

    def send_signal(self, number: int) -> None:
        """Pass a signal on to the running tasks. After any but SIGUSR1, no other task is started."""
        if number != signal.SIGUSR1:
            self._waiting.clear()
        for task in self._running.values():
            task.send_signal(number)

    def _finished_sooner(self, index: int, now: float) -> int:
        """How many more tasks the faster workers would finish in the time that this one takes for one."""
        usual = {worker: statistics.median(seconds) for worker, seconds in self._durations.items()}
        own, count = usual.get(index, 0.0), 0
        for other, seconds in usual.items():
            elapsed = now - self._started.get(other, now)
            if 0 < seconds < own and elapsed <= OVERDUE * seconds:
                left = max(0.0, seconds - elapsed) if other in self._running else 0.0
                count += int((own - left) / seconds)
        return count

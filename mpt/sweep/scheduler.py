"""Giving each worker the next trial as it comes free."""

import signal
from collections.abc import Sequence
from typing import Protocol

from mpt.config import Config, Worker
from mpt.launch.placement import place_workers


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
    def __init__(self, tasks: Sequence[Task], workers: Sequence[Worker]) -> None:
        self._waiting, self._workers = list(tasks), workers
        self._running: dict[int, Task] = {}

    def advance(self) -> bool:
        """Start a waiting task on each free worker. Returns whether any task is still running."""
        self._running = {index: task for index, task in self._running.items() if not task.poll()}
        for index, worker in enumerate(self._workers):
            if index not in self._running and self._waiting:
                self._running[index] = self._waiting.pop(0)
                self._running[index].start(worker)
        return bool(self._running)

    def send_signal(self, number: int) -> None:
        """Pass a signal on to the running tasks. After any but SIGUSR1, no other task is started."""
        if number != signal.SIGUSR1:
            self._waiting.clear()
        for task in self._running.values():
            task.send_signal(number)

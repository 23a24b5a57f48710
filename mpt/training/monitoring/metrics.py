"""The run's totals and series, worked out from the workers' statistics and written as events."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from mpt.devices.local import Device
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.step_stats import SECONDS, Column, StepStats
from mpt.engine.rounds import RoundResult
from mpt.runs.events import Progress, Steps, WorkerTotals
from mpt.training.samplers import mean_drift

# Events come often enough for a dashboard at first, and more rarely as a run grows long.
FLUSH_SECONDS = 0.25, 5.0
FLUSHES_SO_FAR = 2000


@dataclass
class Totals:
    """Over the whole run, across resumes."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    train_seconds: float = 0.0
    startup_seconds: float = 0.0
    validation_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    # By rank: its samples, then its seconds of data, compute, optimizer, wait and sync.
    workers: list[list[float]] = field(default_factory=list)


Total = Literal["startup_seconds", "validation_seconds", "checkpoint_seconds"]


class MetricsRecorder:
    """Rounds are only noted as they end, and worked out together at the next flush."""

    def __init__(
        self,
        steps_per_epoch: int | None,
        tokens_per_sample: int,
        workers: int,
        base_lr: float,
        device: Device,
        events: EventQueue,
    ) -> None:
        self._totals = Totals()
        self._events, self._size, self._base_lr = events, workers, base_lr
        self._steps_per_epoch = steps_per_epoch
        self._tokens_per_sample = tokens_per_sample
        self._device, self._memory = device, device.used_memory()
        self._unwritten: list[tuple[RoundResult, float]] = []
        self._last: RoundResult | None = None
        self._shares = [0.0] * workers
        self._due = 0.0

    @property
    def flush_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def train_seconds(self) -> float:
        return self._totals.train_seconds

    def add_train_seconds(self, seconds: float) -> None:
        self._totals.train_seconds += seconds

    def add_startup_seconds(self, seconds: float) -> None:
        self._totals.startup_seconds += seconds

    @contextlib.contextmanager
    def timing(self, total: Total) -> Iterator[None]:
        start = time.perf_counter()
        yield
        setattr(self._totals, total, getattr(self._totals, total) + time.perf_counter() - start)

    def report_memory(self, stats: StepStats) -> None:
        """Add this worker's memory, as of the last flush."""
        stats.row[Column.MEMORY], stats.row[Column.PEAK_MEMORY] = self._memory

    def observe(self, result: RoundResult) -> None:
        self._unwritten.append((result, self._totals.train_seconds))

    def add_seconds(self, seconds: np.ndarray) -> None:
        """Take the time columns, by round and rank. The last to arrive at a sync waited for nobody."""
        waiting = seconds[..., -1:]
        sync = np.broadcast_to(waiting.min(axis=1, keepdims=True), waiting.shape)
        self._add(1, np.concatenate([seconds[..., :-1], waiting - sync, sync], axis=2).sum(axis=0))

    def flush(self, describe: Callable[[], dict[str, Any]]) -> None:
        """`describe` gives the engine's and the sampler's fields of Progress, and `scalers` by rank."""
        shortest, longest = FLUSH_SECONDS
        self._due = time.monotonic() + min(
            longest, max(shortest, self._totals.train_seconds / FLUSHES_SO_FAR)
        )
        if self._unwritten:
            self._events.announce(self._steps_event())
        if self._last:
            self._events.announce(self._progress(self._last, describe()))
        self._memory = self._device.used_memory()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = Totals(**state)

    def _add(self, column: int, amounts: np.ndarray) -> None:
        rows = self._totals.workers
        rows += [[0.0] * 6 for _ in range(self._size - len(rows))]
        for row, own in zip(rows, amounts.tolist(), strict=False):
            for offset, amount in enumerate(own, column):
                row[offset] += amount

    def _steps_event(self) -> Steps:
        rounds, seconds = zip(*self._unwritten, strict=True)
        self._unwritten, self._last = [], rounds[-1]
        tables = np.stack([result.table for result in rounds])
        samples = np.sum([result.round.samples for result in rounds], axis=0)
        size = sum(result.round.size for result in rounds)
        self._shares = (samples / size).tolist()
        self._add(0, samples[:, None])
        self.add_seconds(tables[:, :, SECONDS])
        totals = self._totals
        totals.step = rounds[-1].round.stop
        totals.samples += size
        totals.tokens += sum(s.round.tokens for s in rounds) + size * self._tokens_per_sample
        totals.skipped_steps += sum(result.skipped for result in rounds)

        def means(column: int, weight: int) -> list[float | None]:
            with np.errstate(all="ignore"):
                return _short((tables[:, :, column].sum(axis=1) / tables[:, :, weight].sum(axis=1)).tolist())

        return Steps(
            step=[result.round.stop for result in rounds],
            seconds=[round(value, 5) for value in seconds],
            loss=means(Column.LOSS, Column.WEIGHT),
            lr=[float(f"{result.multiplier * self._base_lr:.9g}") for result in rounds],
            grad_norm=_short([result.grad_norm for result in rounds]),
            scale=[result.scale for result in rounds if result.scale],
            skipped=[result.round.stop for result in rounds for _ in range(result.skipped)],
            scalars={name: means(column, column + 1) for name, column in self._events.scalars.items()},
        )

    def _progress(self, last: RoundResult, described: dict[str, Any]) -> Progress:
        totals, scalers = self._totals, described.pop("scalers")
        workers = []
        for rank, (samples, data, compute, optimizer, wait, sync) in enumerate(totals.workers):
            worker = WorkerTotals(
                rank=rank,
                samples=int(samples),
                data_seconds=round(data, 5),
                compute_seconds=round(compute, 5),
                optimizer_seconds=round(optimizer, 5),
                wait_seconds=round(wait, 5),
                sync_seconds=round(sync, 5),
            )
            if rank < self._size:  # the others left at a resume, and their work still counts
                worker.share = round(self._shares[rank], 4)
                worker.memory_bytes = int(last.table[rank, Column.MEMORY])
                worker.peak_memory_bytes = int(last.table[rank, Column.PEAK_MEMORY])
                worker.scaler = scalers[rank] if scalers else None
            workers.append(worker)
        return Progress(
            step=totals.step,
            epoch=totals.step / self._steps_per_epoch if self._steps_per_epoch else 0.0,
            samples=totals.samples,
            tokens=totals.tokens or None,
            skipped_steps=totals.skipped_steps,
            train_seconds=totals.train_seconds,
            startup_seconds=totals.startup_seconds,
            validation_seconds=totals.validation_seconds,
            checkpoint_seconds=totals.checkpoint_seconds,
            drift=mean_drift(last.table) or None,
            workers=workers,
            **described,
        )


def _short(values: list[float]) -> list[float | None]:
    """No more digits than fp32 has."""
    return [float(f"{value:.8g}") if math.isfinite(value) else None for value in values]

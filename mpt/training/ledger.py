"""The run's totals and series, kept from the posts and written as events."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mpt.runs.events import Progress, Steps, WorkerTotals
from mpt.training.columns import SECONDS, Column
from mpt.training.mail import Mail
from mpt.training.planners import mean_drift
from mpt.training.rounds import Synced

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


class Ledger:
    """Rounds are only noted as they end, and worked out together at the next flush."""

    def __init__(
        self,
        mail: Mail,
        workers: int,
        steps_per_epoch: int | None,
        tokens_per_sample: int | None,
        base_lr: float,
    ) -> None:
        self.totals = Totals()
        self._mail, self._size, self._base_lr = mail, workers, base_lr
        self._steps_per_epoch, self._tokens_per_sample = steps_per_epoch, tokens_per_sample or 0
        self._noted: list[tuple[Synced, float]] = []
        self._last: Synced | None = None
        self._shares = [0.0] * workers
        self._due = 0.0

    @property
    def flush_due(self) -> bool:
        return time.monotonic() >= self._due

    def note(self, synced: Synced) -> None:
        self._noted.append((synced, self.totals.train_seconds))

    def add_seconds(self, seconds: np.ndarray) -> None:
        """Take the time columns, by round and rank. The last to arrive at a sync waited for nobody."""
        link = seconds[..., -1:]
        sync = np.broadcast_to(link.min(axis=1, keepdims=True), link.shape)
        self._add(1, np.concatenate([seconds[..., :-1], link - sync, sync], axis=2).sum(axis=0))

    def flush(self, describe: Callable[[], dict[str, Any]]) -> None:
        """`describe` gives the fields of Progress that only the policy knows, and `scalers` by rank."""
        shortest, longest = FLUSH_SECONDS
        self._due = time.monotonic() + min(longest, max(shortest, self.totals.train_seconds / FLUSHES_SO_FAR))
        if self._noted:
            self._mail.announce(self._digest())
        if self._last:
            self._mail.announce(self._progress(self._last, describe()))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = Totals(**state)

    def _add(self, column: int, amounts: np.ndarray) -> None:
        rows = self.totals.workers
        rows += [[0.0] * 6 for _ in range(self._size - len(rows))]
        for row, own in zip(rows, amounts.tolist(), strict=False):
            for offset, amount in enumerate(own, column):
                row[offset] += amount

    def _digest(self) -> Steps:
        rounds, seconds = zip(*self._noted, strict=True)
        self._noted, self._last = [], rounds[-1]
        tables = np.stack([synced.table for synced in rounds])
        samples = np.sum([synced.round.samples for synced in rounds], axis=0)
        self._shares = (samples / samples.sum()).tolist()
        self._add(0, samples[:, None])
        self.add_seconds(tables[:, :, SECONDS])
        totals = self.totals
        totals.step = rounds[-1].round.stop
        totals.samples += int(samples.sum())
        totals.tokens += sum(s.round.tokens for s in rounds) + int(samples.sum()) * self._tokens_per_sample
        totals.skipped_steps += sum(synced.skipped for synced in rounds)

        def means(column: int, weight: int) -> list[float | None]:
            with np.errstate(all="ignore"):
                return _short((tables[:, :, column].sum(axis=1) / tables[:, :, weight].sum(axis=1)).tolist())

        return Steps(
            step=[synced.round.stop for synced in rounds],
            seconds=[round(value, 5) for value in seconds],
            loss=means(Column.LOSS, Column.WEIGHT),
            lr=[float(f"{synced.multiplier * self._base_lr:.9g}") for synced in rounds],
            grad_norm=_short([synced.grad_norm for synced in rounds]),
            scale=[synced.scale for synced in rounds if synced.scale],
            skipped=[synced.round.stop for synced in rounds for _ in range(synced.skipped)],
            scalars={name: means(column, column + 1) for name, column in self._mail.scalars.items()},
        )

    def _progress(self, last: Synced, described: dict[str, Any]) -> Progress:
        totals, scalers = self.totals, described.pop("scalers")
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

"""One measured run: what to run, and what its events say afterwards."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from mpt.config import Config, with_overrides
from mpt.launch.placement import place_workers
from mpt.runs.events import Event, Progress, Started, Steps, Validated
from mpt.worker.job import WorkerSpec

Runner = Literal["mpt", "DDP", "Accelerate", "Lightning", "hand-tuned", "Trainer", "TRL"]

WARM_UP = 0.25  # the share of every trial's steps that is left out of its speed, whoever runs it
MIN_SYNCS = 8  # in a trial that is stopped by the clock

_UNINTERRUPTED = ["preview=null", "checkpoint.every=null", "train.max_time=null", "train.early_stopping=null"]
ENDLESS = "train.steps=1000000000"
NO_VALIDATION = ["data.val=null", "data.val_fraction=0", "data.val_collate=null", "train.eval_every=null"]


class Trial(BaseModel):
    config: Config
    workers: list[WorkerSpec]
    runner: Runner = "mpt"
    pass_samples: int | None = None  # for Trainer and TRL, tuned to so many a pass; None is their defaults
    lone_rank: int = 0  # which process takes a trial of one worker
    seconds: float | None = None  # of training, after which it is stopped
    target_loss: float | None = None  # of validation, at which it is stopped

    @classmethod
    def of(cls, config: Config, overrides: Iterable[str] = (), **fields: object) -> "Trial":
        settings = [*_UNINTERRUPTED, *overrides]
        if config.schedule.name == "plateau" and "train.eval_every=null" in settings:
            settings.append("schedule.name=constant")  # which it is, without validations
        config = with_overrides(config, settings)
        return cls.model_validate({"config": config, "workers": place_workers(config), **fields})

    @property
    def ranks(self) -> list[int]:
        return [self.lone_rank] if len(self.workers) == 1 else list(range(len(self.workers)))


@dataclass
class Measurement:
    """A trial's steps, times and losses so far, read from its events."""

    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    curve: list[tuple[float, float]] = field(default_factory=list)  # (seconds, validation loss)
    progress: list[Progress] = field(default_factory=list)
    samples_per_step: float = 0.0
    precision: str = ""
    emulated: bool = False
    memory_bytes: int | None = None

    def take(self, event: Event) -> None:
        if isinstance(event, Steps):
            self.steps += event.step
            self.seconds += event.seconds
            self.losses += event.loss
        elif isinstance(event, Started):
            self.samples_per_step = event.batch_size
            self.precision = "+".join(dict.fromkeys(worker.precision for worker in event.workers))
            self.emulated = any(worker.emulated for worker in event.workers)
        elif isinstance(event, Progress) and event.step:
            self.samples_per_step = event.samples / event.step
            self.progress.append(event)
        elif isinstance(event, Validated) and (loss := event.metrics.get("val_loss")) is not None:
            self.curve.append((event.seconds, loss))

    def is_enough_for(self, trial: Trial) -> bool:
        if trial.target_loss is not None and seconds_to(trial.target_loss, self.curve) is not None:
            return True
        return (
            trial.seconds is not None and len(self.steps) >= MIN_SYNCS and self.seconds[-1] >= trial.seconds
        )

    @property
    def samples_per_second(self) -> float:
        """The speed after warm-up, without the last sync: under el-che the run's end cuts it short."""
        rows = [(0, 0.0), *zip(self.steps, self.seconds, strict=True)]
        if len(rows) > 3:
            rows.pop()
        last_step, end = rows[-1]
        first_step, start = next((row for row in rows[:-1] if row[0] >= WARM_UP * last_step), rows[-2])
        if start == end:
            first_step, start = rows[0]
        return (last_step - first_step) * self.samples_per_step / (end - start)

    @property
    def loss(self) -> float | None:
        """The mean training loss over the last quarter of the steps."""
        rows = zip(self.steps, self.losses, strict=True)
        late = [loss for step, loss in rows if step > 0.75 * self.steps[-1] and loss is not None]
        return statistics.fmean(late) if late else None


def seconds_to(target: float, curve: Sequence[tuple[float, float]]) -> float | None:
    """When the loss first reached the target, on a straight line between two validations."""
    if curve and curve[0][1] <= target:
        return curve[0][0]
    for (before, above), (after, below) in itertools.pairwise(curve):
        if below <= target:
            return before + (after - before) * (above - target) / (above - below)
    return None

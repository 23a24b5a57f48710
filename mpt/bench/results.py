"""Interleaved trials, and the figures that come of them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mpt.bench.pool import TrialFailed, WorkerPool
from mpt.bench.trial import Measurement, Trial, seconds_to

# The ways in which a contender may change the maths.
ROUNDING = "rounds to half precision"
LOCAL_STEPS = "syncs less often than every batch"


class TrialCounter(Protocol):
    def expect(self, trials: int) -> None:
        """This many more trials are to come."""

    def begin(self, name: str) -> None: ...


@dataclass
class Result:
    """One contender, with a measurement from each round."""

    name: str
    trial: Trial
    overrides: list[str] = field(default_factory=list)
    changes_maths: str | None = None  # how, if it does
    measurements: list[Measurement] = field(default_factory=list)
    summed_speed: float | None = None  # of its workers, each alone
    failure: str | None = None

    @property
    def speeds(self) -> list[float]:
        return [each.samples_per_second for each in self.measurements]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds) if self.measurements else 0.0

    @property
    def loss(self) -> float | None:
        losses = [loss for each in self.measurements if (loss := each.loss) is not None]
        return statistics.median(losses) if losses else None

    @property
    def seconds_to_target(self) -> float | None:
        if (target := self.trial.target_loss) is None or not self.measurements:
            return None
        times = [seconds_to(target, each.curve) for each in self.measurements]
        middle = statistics.median(float("inf") if time is None else time for time in times)
        return None if middle == float("inf") else middle

    def as_json(self) -> dict[str, Any]:
        speed = self.speed or None
        return {
            "name": self.name,
            "samples_per_second": speed,
            "spread": [min(self.speeds), max(self.speeds)] if speed else None,
            "memory_bytes": max((each.memory_bytes or 0 for each in self.measurements), default=0) or None,
            "share_of_summed_speed": speed / self.summed_speed if speed and self.summed_speed else None,
            "precision": self.measurements[-1].precision if speed else None,
            "loss": self.loss,
            "seconds_to_target": self.seconds_to_target,
            "overrides": self.overrides,
            "changes_maths": self.changes_maths,
            "failure": self.failure,
        }


@dataclass(frozen=True)
class Ratio:
    """The median, least and greatest of ratios that were each taken within one round."""

    name: str
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, name: str, tops: Sequence[float], bottoms: Sequence[float]) -> "Ratio":
        ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
        return cls(name, statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}× ({self.low:.2f} to {self.high:.2f})"


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    recommended: list[str] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # checks that did not hold

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [result.as_json() for result in self.results],
            "recommended": self.recommended,
            "ratios": [vars(ratio) for ratio in self.ratios],
            "notes": self.notes,
            "problems": self.problems,
        }


def interleave(pool: WorkerPool, results: Sequence[Result], rounds: int, progress: TrialCounter) -> None:
    """Give each contender one trial a round, so that changes in the machine's speed affect all alike."""
    for number in range(rounds):
        for result in results[:: -1 if number % 2 else 1]:
            progress.begin(result.name)
            if result.failure:
                continue
            try:
                result.measurements.append(pool.run(result.trial))
            except TrialFailed as error:
                result.measurements, result.failure = [], str(error)

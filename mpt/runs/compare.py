"""Several runs side by side: how their configs differ, and how soon each reached the same loss."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.runs import phrases, units
from mpt.runs.findings import find_all
from mpt.runs.run import Run


@dataclass(frozen=True)
class TimeToLoss:
    """The lowest loss that every run reached, and the training time that each needed for it."""

    metric: str  # val_loss, or train_loss where a run has too few validations to draw a curve
    target: float
    seconds: list[float | None]


def labels(runs: Sequence[Run]) -> list[str]:
    """The folders' names, or their paths where names repeat."""
    names = [run.folder.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.folder.path) for run in runs]


def config_differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    configs = [dict(flatten(run.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "name")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a nested config, under its dotted key."""
    for key, value in mapping.items():
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            value = dict(enumerate(value))  # as an override names them: distributed.workers.1.precision
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def smoothed_loss(run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, seconds, and the mean loss of the fiftieth of the run that ends at each."""
    steps, losses = run.series.even("loss")
    if not len(steps):
        return steps, steps, losses
    seconds = np.interp(steps, run.series["step"], run.series["seconds"])
    window = np.minimum(steps / 4, min(1000, max(10, steps[-1] / 50)))  # short at first, where it would lag
    start = np.searchsorted(steps, steps - np.maximum(window, 1), side="right")
    end = np.arange(1, len(steps) + 1)
    sums = np.concatenate([[0], np.cumsum(losses)])
    return steps, seconds, (sums[end] - sums[start]) / (end - start)


def validation_curve(run: Run, metric: str = "val_loss") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, seconds and values."""
    rows = [
        (e.step, e.seconds, value)
        for e in run.validations_from_start
        if (value := e.metrics.get(metric)) is not None
    ]
    steps, seconds, values = np.array(rows, dtype=float).reshape(-1, 3).T
    return steps, seconds, values


def time_to_loss(runs: Sequence[Run]) -> TimeToLoss | None:
    metric, curves = "val_loss", [validation_curve(run) for run in runs]
    if any(len(steps) < 3 and len(run.series) for run, (steps, _, _) in zip(runs, curves, strict=True)):
        metric, curves = "train_loss", [smoothed_loss(run) for run in runs]
    bests = [float(losses.min()) for _, _, losses in curves if len(losses)]
    if len(bests) < 2:
        return None
    return TimeToLoss(
        metric, max(bests), [_first_reached(seconds, losses, max(bests)) for _, seconds, losses in curves]
    )


def _first_reached(seconds: np.ndarray, losses: np.ndarray, target: float) -> float | None:
    if not len(losses):
        return None
    index = int(np.argmax(losses <= target))
    if index == 0:
        return float(seconds[0])
    return float(np.interp(target, losses[[index, index - 1]], seconds[[index, index - 1]]))


def difference_rows(runs: Sequence[Run]) -> list[list[str]]:
    return [[key, *map(_setting, values)] for key, values in config_differences(runs).items()]


def _setting(value: Any) -> str:
    if value is None:
        return units.UNKNOWN
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_setting(v)}" for key, v in value.items() if v is not None) + "}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def result_rows(runs: Sequence[Run]) -> list[list[str]]:
    columns = [dict(_results(run)) for run in runs]
    if result := time_to_loss(runs):
        soonest = min(seconds for seconds in result.seconds if seconds is not None)
        for column, seconds in zip(columns, result.seconds, strict=True):
            behind = f" ({seconds / soonest:.2f}×)" if seconds and soonest and seconds > soonest else ""
            column[f"time to {result.metric} {units.number(result.target)}"] = (
                units.duration(seconds) + behind
            )
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, units.UNKNOWN) for column in columns)] for name in names]


def _results(run: Run) -> Iterator[tuple[str, str]]:
    yield "status", phrases.status(run)
    if started := run.started:
        yield "policy", started.policy
        yield "workers", ", ".join(f"{plan.device} {plan.precision}" for plan in started.workers)
        if simulated := phrases.simulated(started):
            yield "simulated", simulated
    if (progress := run.progress) and progress.train_seconds:
        yield "steps", f"{run.step:,}"
        yield "skipped", f"{progress.skipped_steps:,}"
        yield "training time", units.duration(progress.train_seconds)
        yield "samples/s", units.count(progress.samples / progress.train_seconds)
        if progress.tokens:
            yield "tokens/s", units.count(progress.tokens / progress.train_seconds)
        yield "peak memory", units.memory(max((w.peak_memory_bytes for w in run.workers), default=0))
    yield "warnings", str(sum(finding.severity == "warning" for finding in find_all(run)))
    for name, value in run.final_metrics.items():
        if value is not None:
            yield name, units.metric(name, value)

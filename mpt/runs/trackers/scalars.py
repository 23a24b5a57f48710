"""A run's events as rows of tagged scalars, such as `train/loss` and `val/accuracy`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpt.runs.events import Event, Progress, Started, Steps, Validated
from mpt.runs.timing import LOOP_PARTS, pace_between


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]

    @classmethod
    def of(cls, step: int, time: float, values: Mapping[str, float | None]) -> "Row":
        return cls(step, time, {name: value for name, value in values.items() if value is not None})


def step_rows(event: Steps, prefix: str = "") -> Iterator[Row]:
    standard: dict[str, Sequence[float | None]] = {
        "loss": event.loss,
        "lr": event.lr,
        "grad_norm": event.grad_norm,
        "loss_scale": event.scale,
    }
    columns = {prefix + name: values for name, values in {**event.scalars, **standard}.items() if values}
    for index, step in enumerate(event.step):
        time = event.time - (event.seconds[-1] - event.seconds[index])
        yield Row.of(step, time, {name: values[index] for name, values in columns.items()})


class TaggedScalars:
    """Turns events into rows. It keeps the last Progress, as speeds come from the difference of two."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def rows(self, event: Event) -> Iterator[Row]:
        match event:
            case Started():
                self._progress = None
            case Steps():
                yield from step_rows(event, "train/")
            case Validated():
                metrics = {f"val/{name.removeprefix('val_')}": value for name, value in event.metrics.items()}
                yield Row.of(event.step, event.time, metrics)
            case Progress():
                yield from self._progress_rows(event)

    def _progress_rows(self, event: Progress) -> Iterator[Row]:
        before, self._progress = self._progress, event
        pace = pace_between(before, event) if before else None
        if pace is None:
            return
        values = {
            "speed/samples_per_second": pace.samples / pace.step_seconds,
            "speed/tokens_per_second": pace.tokens and pace.tokens / pace.step_seconds,
            "train/skipped_steps": event.skipped_steps,
            "el_che/anchor": event.anchor,
            "el_che/drift": event.drift,
        }
        for worker in event.workers:
            values[f"share/rank{worker.rank}"] = worker.share
            values[f"memory_bytes/rank{worker.rank}"] = worker.memory_bytes
            for part in LOOP_PARTS:
                values[f"{part}_seconds/rank{worker.rank}"] = getattr(pace.workers[worker.rank], part)
        yield Row.of(event.step, event.time, values)

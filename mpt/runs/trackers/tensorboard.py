"""A run's events as TensorBoard scalars, written without torch."""

from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from mpt.runs.events import Event, Progress, Started, Steps, Validated
from mpt.runs.timing import LOOP_PARTS, pace_between


class TensorBoardTracker:
    def __init__(self, folder: Path) -> None:
        self._writer = EventFileWriter(str(folder), max_queue_size=1000, flush_secs=5)
        self._progress: Progress | None = None

    def write(self, event: Event) -> None:
        match event:
            case Started():
                # TensorBoard drops what it has from this step on, as mpt's own reports do.
                start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
                self._writer.add_event(
                    event_pb2.Event(wall_time=event.time, step=event.step + 1, session_log=start)
                )
                self._progress = None
            case Steps():
                self._write_steps(event)
            case Validated():
                metrics = {f"val/{name.removeprefix('val_')}": value for name, value in event.metrics.items()}
                self._scalars(event.time, event.step, metrics)
            case Progress():
                self._write_progress(event)

    def close(self) -> None:
        self._writer.close()

    def _write_steps(self, event: Steps) -> None:
        standard: dict[str, Sequence[float | None]] = {
            "loss": event.loss,
            "lr": event.lr,
            "grad_norm": event.grad_norm,
            "loss_scale": event.scale,
        }
        columns = {
            f"train/{name}": values for name, values in {**event.scalars, **standard}.items() if values
        }
        for row, step in enumerate(event.step):
            time = event.time - (event.seconds[-1] - event.seconds[row])
            self._scalars(time, step, {tag: values[row] for tag, values in columns.items()})

    def _write_progress(self, event: Progress) -> None:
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
        self._scalars(event.time, event.step, values)

    def _scalars(self, time: float, step: int, values: dict[str, float | None]) -> None:
        summary = summary_pb2.Summary()
        for tag, value in values.items():
            if value is not None:
                summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event_pb2.Event(wall_time=time, step=step, summary=summary))

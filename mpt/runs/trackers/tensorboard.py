"""`log.tensorboard`: a run's events as TensorBoard scalars, written without torch."""

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from mpt.runs.events import Event, Started, Status
from mpt.runs.trackers import TrackedRun
from mpt.runs.trackers.scalars import TaggedScalars


class TensorBoardTracker:
    id = None

    def __init__(self, run: TrackedRun) -> None:
        self._writer = EventFileWriter(str(run.folder.tensorboard), max_queue_size=1000, flush_secs=5)
        self._scalars = TaggedScalars()

    def write(self, event: Event) -> None:
        if isinstance(event, Started):
            # TensorBoard drops what it has from this step on, as mpt's own reports do.
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._writer.add_event(
                event_pb2.Event(wall_time=event.time, step=event.step + 1, session_log=start)
            )
        for row in self._scalars.rows(event):
            summary = summary_pb2.Summary()
            for tag, value in row.values.items():
                summary.value.add(tag=tag, simple_value=value)
            self._writer.add_event(event_pb2.Event(wall_time=row.time, step=row.step, summary=summary))

    def close(self, status: Status) -> None:
        self._writer.close()

"""`log.target`: the user's own function, called for each logged row."""

from mpt.config.targets import load_target
from mpt.runs.events import Event, Status, Steps, Validated
from mpt.runs.trackers import TrackedRun
from mpt.runs.trackers.scalars import Row, step_rows


class TargetTracker:
    id = None

    def __init__(self, run: TrackedRun) -> None:
        assert run.log.target is not None
        self._function = load_target(run.log.target, "log.target")
        self._tell = run.tell
        self._warned = False

    def write(self, event: Event) -> None:
        if isinstance(event, Steps):
            for row in step_rows(event):
                self._call(row)
        elif isinstance(event, Validated):
            self._call(Row.of(event.step, event.time, event.metrics))

    def close(self, status: Status) -> None:
        pass

    def _call(self, row: Row) -> None:
        try:
            self._function(row.step, row.values)
        except (Exception, SystemExit) as error:
            if not self._warned:
                self._tell(
                    "warning", f"it raised {error!r} at step {row.step}. It still gets the later rows."
                )
            self._warned = True

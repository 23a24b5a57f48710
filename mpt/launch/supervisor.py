"""Watching one start of the workers, on all hosts, until it ends."""

import time
from collections.abc import Sequence
from typing import Protocol

from mpt.launch.screen import Screen
from mpt.launch.signals import Signals
from mpt.launch.state import Crew, CrewState
from mpt.launch.verdict import hang_verdict, interrupted, verdict
from mpt.launch.watchdog import Watchdog
from mpt.runs.events import Ended

POLL_SECONDS = 0.05
# After a failure: time for the true cause to arrive, and for a checkpoint in flight to land.
_FAILURE_GRACE = 2.0
# After a good end: time for users' exit handlers, such as a logger's last upload.
_EXIT_GRACE = 30.0


class Record(Protocol):
    """Whoever keeps the run folder."""

    @property
    def training(self) -> bool:
        """Whether these workers are past set-up, and so have something to save."""

    def follow(self, output: Sequence[tuple[int, str]]) -> None: ...


def supervise(
    crews: Sequence[Crew], timeout: float, signals: Signals, screen: Screen, record: Record | None = None
) -> tuple[Ended, bool]:
    """How it ended, and whether anybody had asked it to stop. No worker is left afterwards."""

    def take_in(states: list[CrewState]) -> list[CrewState]:
        if record:
            record.follow([chunk for state in states for chunk in state.output])
        screen.show(states)
        return states

    def halt(stacks: bool = False) -> list[CrewState]:
        states = take_in([crew.halt(stacks) for crew in crews])
        screen.flush()
        return states

    watchdog = Watchdog(timeout)
    deadline = float("inf")
    stop = 0
    while True:
        states, now = take_in([crew.poll() for crew in crews]), time.monotonic()
        deadline = min(deadline, now + _grace(states))
        settled = deadline < float("inf")
        if now >= deadline or (settled and signals.urgent):
            return verdict(halt()), bool(stop)
        if not stop and (stop := max(state.stop_signal for state in states)) and not settled:
            if not (record and record.training):
                halt()
                return interrupted(stop, "before training began"), True
            screen.say("Stopping after a checkpoint. Press Ctrl-C to stop at once, without one.")
        if signals.urgent:
            halt()
            return interrupted(signals.stop, "at once, without a last checkpoint"), True
        workers = [worker for state in states for worker in state.workers]
        if not settled and all(state.workers for state in states) and watchdog.is_hung(workers, now):
            return hang_verdict(halt(stacks=True), timeout), bool(stop)
        time.sleep(POLL_SECONDS)


def _grace(states: Sequence[CrewState]) -> float:
    """How much longer the workers may live."""
    workers = [worker for state in states for worker in state.workers]
    all_known = all(state.workers for state in states)
    if all_known and all(worker.gone for worker in workers):
        return 0.0
    if any(worker.farewell and worker.farewell.kind == "bad_input" for worker in workers):
        return 0.0
    if any(state.failure for state in states) or any(worker.failed for worker in workers):
        return _FAILURE_GRACE
    if all_known and all(worker.ended for worker in workers):
        return _EXIT_GRACE
    return float("inf")

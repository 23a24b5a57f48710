"""Watching one start of the workers, on all hosts, until it ends."""

import dataclasses
import time
from collections.abc import Sequence

from mpt.launch.memory_retry import asked_retry
from mpt.launch.output import OutputRelay
from mpt.launch.root_cause import hang_cause, interrupted, root_cause
from mpt.launch.run_folder.recorder import RunRecorder
from mpt.launch.signals import Signals
from mpt.launch.watchdog import Watchdog
from mpt.launch.workers.state import GroupState, WorkerGroup
from mpt.runs.events import Ended

POLL_SECONDS = 0.05
# After a failure: time for the true cause to arrive, and for a checkpoint in flight to land.
_FAILURE_GRACE = 2.0
# After a good end: time for users' exit handlers, such as a logger's last upload.
_EXIT_GRACE = 30.0


def supervise(
    groups: Sequence[WorkerGroup],
    timeout: float,
    signals: Signals,
    relay: OutputRelay,
    recorder: RunRecorder | None = None,
) -> tuple[Ended, bool]:
    """Poll the workers until none is left. Returns how they ended, and whether a stop was requested."""

    def relay_output(states: list[GroupState]) -> list[GroupState]:
        if recorder:
            recorder.follow([chunk for state in states for chunk in state.output])
        relay.show(states)
        return states

    def kill(stacks: bool = False) -> list[GroupState]:
        states = relay_output([group.kill(stacks) for group in groups])
        relay.flush()
        return states

    watchdog = Watchdog(timeout)
    deadline = float("inf")
    stop = 0
    while True:
        states, now = relay_output([group.poll() for group in groups]), time.monotonic()
        deadline = min(deadline, now + _grace(states))
        settled = deadline < float("inf")
        if now >= deadline or (settled and signals.urgent):
            states = kill()
            ended = asked_retry(states) or root_cause(states)
            return dataclasses.replace(ended, peak_memory_bytes=_peaks(states)), bool(stop)
        if not stop and (stop := max(state.stop_signal for state in states)) and not settled:
            if not (recorder and recorder.training):
                kill()
                return interrupted(stop, "before training began"), True
            relay.say("Stopping after a checkpoint. Press Ctrl-C again to stop at once, without one.")
        if signals.urgent:
            kill()
            return interrupted(signals.stop, "at once, without a last checkpoint"), True
        workers = [worker for state in states for worker in state.workers]
        if not settled and all(state.workers for state in states) and watchdog.is_hung(workers, now):
            return hang_cause(kill(stacks=True), timeout), bool(stop)
        time.sleep(POLL_SECONDS)


def _peaks(states: Sequence[GroupState]) -> dict[int, int]:
    reports = {worker.rank: worker.exit_report for state in states for worker in state.workers}
    return {rank: report.peak_memory_bytes for rank, report in reports.items() if report}


def _grace(states: Sequence[GroupState]) -> float:
    """How much longer the workers may live."""
    workers = [worker for state in states for worker in state.workers]
    all_known = all(state.workers for state in states)
    if all_known and all(worker.gone for worker in workers):
        return 0.0
    if any(worker.exit_report and worker.exit_report.kind == "bad_input" for worker in workers):
        return 0.0
    if any(state.failure for state in states) or any(worker.failed for worker in workers):
        return _FAILURE_GRACE
    if all_known and all(worker.ended for worker in workers):
        return _EXIT_GRACE
    return float("inf")

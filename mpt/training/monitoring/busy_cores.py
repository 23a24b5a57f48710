"""Whether a CPU worker's threads wait for cores that other processes hold."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from mpt.devices.kinds import is_host
from mpt.runs.events import Note, WorkerPlan

# A wait is worth a note from this many seconds, and this share of the threads' time.
_LEAST_SECONDS, _LEAST_SHARE = 0.3, 0.25


class SchedulerSeconds(NamedTuple):
    ran: float
    waited: float


def scheduler_seconds() -> SchedulerSeconds:
    """How long this process's threads have run, and have waited for a core. Only Linux counts them."""
    ran = waited = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            counts = file.read_text().split()
            ran, waited = ran + int(counts[0]), waited + int(counts[1])
    return SchedulerSeconds(ran / 1e9, waited / 1e9)


def busy_cores_notes(plan: WorkerPlan, before: SchedulerSeconds, after: SchedulerSeconds) -> list[Note]:
    """A note if a CPU worker's threads waited long for cores between the two readings.

    torch's threads spin until all have finished an operation, so one without a core holds up the rest.
    """
    ran, waited = after.ran - before.ran, after.waited - before.waited
    if (
        not is_host(plan.device)
        or plan.threads < 2
        or waited < max(_LEAST_SECONDS, _LEAST_SHARE * (ran + waited))
    ):
        return []
    message = (
        f"Rank {plan.rank}'s {plan.threads} threads waited for a free core {waited / (ran + waited):.0%} of "
        "the time in its trial passes, which can slow training several times over. Stop what else keeps the "
        "CPU busy, or set OMP_NUM_THREADS or the worker's `threads` to the number of free cores."
    )
    return [Note(severity="info", code="busy-cores", message=message, rank=plan.rank)]

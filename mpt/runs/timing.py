"""Where the time went: over the whole run, and a step at a time between two Progress events."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from mpt.runs.events import Progress, WorkerTotals
from mpt.runs.run import Run

LOOP_PARTS = ("data", "compute", "optimizer", "wait", "sync")
PART_NAMES = {
    "startup": "start-up",
    "data": "data",
    "compute": "compute",
    "optimizer": "optimizer",
    "wait": "wait",
    "sync": "sync",
    "other": "other",
    "validation": "validation",
    "checkpoint": "checkpoints",
}


def wall_seconds(progress: Progress) -> float:
    outside = progress.startup_seconds + progress.validation_seconds + progress.checkpoint_seconds
    return progress.train_seconds + outside


def breakdown(progress: Progress, worker: WorkerTotals) -> dict[str, float]:
    """One worker's seconds by part, summing to the run's wall time."""
    loop = {part: getattr(worker, f"{part}_seconds") for part in LOOP_PARTS}
    timed = sum(loop.values())
    if timed > progress.train_seconds:  # each worker has its own clock, and the run's is rank 0's
        loop = {part: seconds * progress.train_seconds / timed for part, seconds in loop.items()}
    return {
        "startup": progress.startup_seconds,
        **loop,
        "other": max(0.0, progress.train_seconds - timed),
        "validation": progress.validation_seconds,
        "checkpoint": progress.checkpoint_seconds,
    }


@dataclass(frozen=True)
class WorkerPace:
    """One worker's samples and seconds for each step of the run."""

    samples: float
    data: float
    compute: float
    optimizer: float
    wait: float
    sync: float

    @property
    def busy(self) -> float:
        return self.data + self.compute

    @property
    def speed(self) -> float:
        """Samples a second, while it has work."""
        return self.samples / self.busy if self.busy > 0 else 0.0


@dataclass(frozen=True)
class Pace:
    """The mean step between two moments of a run."""

    first_step: int
    steps: int
    step_seconds: float
    samples: float
    tokens: float | None
    workers: dict[int, WorkerPace]

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds


def pace_between(before: Progress | None, after: Progress) -> Pace | None:
    """None if nothing was trained in between. Without `before`, since the run began."""
    first_step = before.step if before else 0
    steps = after.step - first_step
    seconds = after.train_seconds - (before.train_seconds if before else 0)
    if steps <= 0 or seconds <= 0:
        return None

    def per_step(old: object, new: object, name: str) -> float:
        return max(0, getattr(new, name) - (getattr(old, name, 0) or 0)) / steps

    earlier = {worker.rank: worker for worker in before.workers} if before else {}
    names = ("samples", *(f"{part}_seconds" for part in LOOP_PARTS))
    workers = {
        worker.rank: WorkerPace(*(per_step(earlier.get(worker.rank), worker, name) for name in names))
        for worker in after.workers
    }
    tokens = per_step(before, after, "tokens") if after.tokens else None
    return Pace(first_step, steps, seconds / steps, per_step(before, after, "samples"), tokens, workers)


def current_history(run: Run) -> list[Progress]:
    """Progress since the workers last started. Before that, they may have been others."""
    return [event for event in run.history if run.started and event.step > run.started.step]


def recent_pace(run: Run, seconds: float = 5.0) -> Pace | None:
    if run.progress is None:
        return None
    history = current_history(run) or run.history
    cutoff = run.progress.train_seconds - seconds
    before = next((event for event in reversed(history) if event.train_seconds <= cutoff), history[0])
    return pace_between(before, run.progress) or pace_between(None, run.progress)


def slices(history: list[Progress], most: int) -> list[Pace]:
    """Up to `most` consecutive stretches of about equal time."""
    if len(history) < 2:
        return []
    spacing = (history[-1].train_seconds - history[0].train_seconds) / most
    marks = history[:1]
    for event in history[1:]:
        if event.train_seconds >= history[0].train_seconds + spacing * len(marks) - 1e-9:
            marks.append(event)
    return [pace for before, after in pairwise(marks) if (pace := pace_between(before, after))]


def typical_pace(run: Run) -> Pace | None:
    """The median over stretches of the run, which neither warm-up nor a passing stall can move."""
    paces = slices(current_history(run), 9)
    if not paces or run.started is None:
        return None
    workers = {}
    for plan in run.started.workers:
        own = [vars(pace.workers[plan.rank]).values() for pace in paces if plan.rank in pace.workers]
        if not own:
            return None
        workers[plan.rank] = WorkerPace(*map(median, zip(*own, strict=True)))
    return Pace(
        paces[0].first_step,
        sum(pace.steps for pace in paces),
        median(pace.step_seconds for pace in paces),
        median(pace.samples for pace in paces),
        None,
        workers,
    )

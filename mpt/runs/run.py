"""The state of a run, built from its events. Every view and report reads one."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from mpt.runs.events import (
    Answered,
    Compared,
    Ended,
    Event,
    Gain,
    Launched,
    Note,
    Previewed,
    Progress,
    RangeSampled,
    Restored,
    Sampled,
    Saved,
    Started,
    Starting,
    Status,
    Steps,
    Validated,
    WorkerPlan,
    WorkerTotals,
)
from mpt.runs.folder import RunFolder
from mpt.runs.series import Series

_HISTORY = 600
_NOTES = 200
_PREVIEWS = 64
_ANSWERS = 16

StepEvent = TypeVar("StepEvent", Validated, Answered)


@dataclass
class Run:
    folder: RunFolder
    row_limit: int | None = None  # bounds `series` and `validations`; None keeps every row
    config: dict[str, Any] = field(default_factory=dict)
    launched: Launched | None = None
    started: Started | None = None
    ended: Ended | None = None
    alive: bool = False
    launches: int = 0
    plans: dict[int, WorkerPlan] = field(default_factory=dict)  # of every rank that ever took part
    series: Series = field(init=False)
    history: list[Progress] = field(default_factory=list)  # evenly spaced; the last is the newest
    validations: list[Validated] = field(default_factory=list)
    initial: Validated | None = None  # at step 0, which has no checkpoint and so is not among `validations`
    answers_before: Answered | None = None
    answers: list[Answered] = field(default_factory=list)  # the last few after step 0
    restored: Restored | None = None
    previews: list[Previewed] = field(default_factory=list)
    saves: list[Saved] = field(default_factory=list)
    gain: Gain | None = None
    starting: Starting | None = None
    worker_notes: list[Note] = field(default_factory=list)
    launcher_notes: list[Note] = field(default_factory=list)
    ranges: dict[int, RangeSampled] = field(default_factory=dict)  # each rank's newest
    samples: list[Sampled] = field(default_factory=list)
    comparisons: dict[int, Compared] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # what could not be read

    def __repr__(self) -> str:
        return f"<Run {self.folder.path}: {self.status} at step {self.step:,}>"

    def __post_init__(self) -> None:
        self.series = Series(self.row_limit)

    @property
    def name(self) -> str:
        return self.launched.name if self.launched else str(self.setting("name", self.folder.path.name))

    @property
    def is_pipeline(self) -> bool:
        return self.started is not None and self.started.sharding == "pipeline"

    @property
    def dead(self) -> bool:
        """Whether its launcher is gone, and never said how the run ended."""
        return self.ended is None and not self.alive

    @property
    def status(self) -> Status:
        if self.ended:
            return self.ended.status
        return "running" if self.alive else "failed"

    @property
    def progress(self) -> Progress | None:
        return self.history[-1] if self.history else None

    @property
    def step(self) -> int:
        return max(self.progress.step if self.progress else 0, self.started.step if self.started else 0)

    @property
    def notes(self) -> list[Note]:
        return sorted(self.worker_notes + self.launcher_notes, key=lambda note: note.time)

    @property
    def train_loss(self) -> float | None:
        """The mean over the last twentieth of the steps, and at most the last 100."""
        return self.series.recent("loss", self.train_loss_rows)

    @property
    def train_loss_rows(self) -> int:
        return min(100, max(1, len(self.series) // 20))

    @property
    def final_validation(self) -> Validated | None:
        """The validation of the final weights: the last one, or the best after an early stop."""
        return self._of_final_weights(self.validations)

    @property
    def answers_after(self) -> Answered | None:
        return self._of_final_weights(self.answers)

    def _of_final_weights(self, events: list[StepEvent]) -> StepEvent | None:
        return next((e for e in reversed(events) if not self.restored or e.step == self.restored.step), None)

    @property
    def final_metrics(self) -> dict[str, float | None]:
        validated = final.metrics if (final := self.final_validation) else {}
        usual = dict.fromkeys(("val_loss", "val_accuracy", "val_perplexity"))
        return {"train_loss": self.train_loss} | usual | validated

    @property
    def validations_from_start(self) -> list[Validated]:
        return [self.initial, *self.validations] if self.initial else self.validations

    @property
    def workers(self) -> list[WorkerTotals]:
        """Each worker that trains now, and each that left at a resume with work to its name."""
        totals = (
            {plan.rank: WorkerTotals(rank=plan.rank) for plan in self.started.workers} if self.started else {}
        )
        totals |= {worker.rank: worker for worker in self.progress.workers} if self.progress else {}
        # Progress lags a step, and misses the last validation, the last checkpoint and the final weights.
        for rank, peak in self.ended.peak_memory_bytes.items() if self.ended else ():
            if rank in totals and peak > totals[rank].peak_memory_bytes:
                totals[rank] = replace(totals[rank], peak_memory_bytes=peak)
        return [totals[rank] for rank in sorted(totals) if rank in self.plans]

    def setting(self, key: str, default: Any = None) -> Any:
        """A config value by its dotted key."""
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def apply(self, event: Event, from_launcher: bool = False) -> None:
        match event:
            case Steps():
                self.series.extend(event)
            case Progress():
                self._add_progress(event)
            case Launched():
                self.launched, self.ended = event, None
                self.launches += 1
            case Starting():
                self.starting = event
            case Started():
                self._rewind(event)
            case Validated(step=0):
                self.initial = event
            case Answered(step=0):
                self.answers_before = event
            case Answered():
                self.answers = [*self.answers[-_ANSWERS:], event]
            case Restored():
                self.restored = event
            case Validated():
                self._add_validation(event)
            case Previewed():
                self.previews.append(event)
                if len(self.previews) > _PREVIEWS:
                    del self.previews[1:-1:2]
            case Saved():
                self.saves = [*[save for save in self.saves if save.best][-1:], event]
            case Gain():
                self.gain = event
            case Note():
                _add_note(self.launcher_notes if from_launcher else self.worker_notes, event)
            case RangeSampled():
                self.ranges[event.rank] = event
            case Sampled():
                self.samples.append(event)
            case Compared():
                self.comparisons[event.rank] = event
            case Ended():
                self.ended = event

    def _rewind(self, started: Started) -> None:
        """Drop what came after the checkpoint that the run resumes from, as it will be done again."""
        step = started.step
        old = self.started
        if old and (old.policy != started.policy or len(old.workers) != len(started.workers)):
            self.gain = None
        self.started = started
        self.plans |= {plan.rank: plan for plan in started.workers}
        self.series.truncate(step)
        self.history = [event for event in self.history if event.step <= step]
        self.validations = [event for event in self.validations if event.step <= step]
        self.answers, self.restored = [event for event in self.answers if event.step <= step], None
        self.previews = [event for event in self.previews if event.step <= step]
        self.saves = [event for event in self.saves if event.step <= step]
        self.worker_notes = [note for note in self.worker_notes if (note.step or 0) <= step]
        self.ranges = {rank: event for rank, event in self.ranges.items() if event.step <= step}

    def _add_progress(self, event: Progress) -> None:
        history = self.history
        spacing = 2 * event.train_seconds / _HISTORY
        if len(history) > 2 and history[-1].train_seconds - history[-2].train_seconds < spacing:
            history.pop()
        history.append(event)
        if len(history) > _HISTORY:
            kept = history[:1]
            for earlier in history[1:-1]:
                if earlier.train_seconds - kept[-1].train_seconds > spacing:
                    kept.append(earlier)
            self.history = [*kept, event]

    def _add_validation(self, event: Validated) -> None:
        if self.validations and self.validations[-1].step == event.step:
            self.validations.pop()
        self.validations.append(event)
        if self.row_limit and len(self.validations) > self.row_limit // 16:
            best = self.best_validation(
                self.setting("checkpoint.best.metric", "val_loss"),
                self.setting("checkpoint.best.mode", "min"),
            )
            last = len(self.validations) - 1
            self.validations = [
                each for i, each in enumerate(self.validations) if (last - i) % 2 == 0 or each is best
            ]

    def best_validation(self, metric: str = "val_loss", mode: str = "min") -> Validated | None:
        scored = [event for event in self.validations if event.metrics.get(metric) is not None]
        sign = -1 if mode == "max" else 1
        return min(scored, key=lambda event: sign * (event.metrics[metric] or 0), default=None)


def _add_note(notes: list[Note], note: Note) -> None:
    """Append a note, replacing an equal one: set-up repeats its notes at each resume."""
    notes[:] = [
        old for old in notes if (old.code, old.rank, old.message) != (note.code, note.rank, note.message)
    ]
    notes.append(note)
    if len(notes) > _NOTES:
        del notes[_NOTES // 2]  # the first tell how trouble began, and the last how it ended

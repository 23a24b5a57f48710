"""The training loop."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.distributed.step_stats import SECONDS, Column, StepStats
from mpt.engine.base import Engine
from mpt.engine.clock import Clock
from mpt.engine.rounds import Round, RoundResult
from mpt.engine.weights import extra_state
from mpt.runs.events import Validated
from mpt.training.checkpointing import CheckpointManager
from mpt.training.monitoring.metrics import MetricsRecorder, Total
from mpt.training.monitoring.split_warnings import SplitWarnings
from mpt.training.monitoring.warnings import RunMonitor
from mpt.training.plateau import PlateauWatcher
from mpt.training.samplers import ShareSampler
from mpt.training.state import TrainingState
from mpt.training.triggers import Due, Triggers
from mpt.training.validation import Validator
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Outcome


@dataclass
class Trainer:
    """Every worker runs the same loop on the same statistics, so all make the same decisions."""

    engine: Engine
    sampler: ShareSampler
    triggers: Triggers
    validator: Validator
    checkpoints: CheckpointManager
    plateau: PlateauWatcher
    state: TrainingState
    metrics: MetricsRecorder
    monitor: RunMonitor
    split_warnings: SplitWarnings
    events: EventQueue
    clock: Clock
    group: Group
    context: WorkerContext
    step: int
    lookahead: int  # steps to deal ahead, so that loader processes can prefetch
    next_phase: Phase  # the first step of a compiled model may take any time
    memory_limit: Callable[[], contextlib.AbstractContextManager[None]]
    _dealt: deque[Round] = field(default_factory=deque)
    _last_recorded: float = 0.0

    @property
    def steps_left(self) -> int:
        return self.triggers.total_steps - self.step

    def run(self, after_round: Callable[[], None]) -> Outcome:
        if self._has_steps_to_take():
            self.checkpoints.rename_final(self.step)
        with contextlib.closing(self.checkpoints):
            return self._run(self.state.owes_validation, after_round)

    def _run(self, validation_owed: bool, after_round: Callable[[], None]) -> Outcome:
        outcome = None
        if self.step == 0:
            self._measure_start()
        if validation_owed or not self._has_steps_to_take():
            outcome = self._validate_and_save(Due(validate=validation_owed))
        while outcome is None:
            self._start_clocks()
            while True:
                self._train_round()
                after_round()
                if self.triggers.fire_at(self.step):
                    break
            self._record(self.engine.finish_syncs())
            outcome = self._validate_and_save(self.triggers.take(self.step))
        if outcome.reason == "completed" and not self.plateau.ends_with_best:
            self._answer_prompts()
        self.monitor.conclude()
        return outcome

    def _measure_start(self) -> None:
        """Measure what the end is compared with. No checkpoint is saved, so this is never the best."""
        # It counts as start-up, since the time left is estimated from what validation has cost a step.
        if self.validator.validates_at_start():
            self._validate(Due(validate=True), "startup_seconds")
        self._answer_prompts("startup_seconds")

    def _answer_prompts(self, total: Total = "validation_seconds") -> None:
        if self.checkpoints.enabled:  # a benchmark has no report
            with self.metrics.timing(total):
                self.events.announce(*self.validator.answers(self.step))
            self.context.beat(Phase.WORKING)

    def try_one_round(self) -> None:
        """Train on one round and validate one batch, for `mpt check`."""
        self._start_clocks()
        self._train_round()
        self._record(self.engine.finish_syncs())
        self.validator.validate(most_batches=1)
        self._flush()
        self.events.flush()

    def next_round(self) -> Round:
        rounds, total = self._dealt, self.triggers.total_steps
        while not rounds or rounds[-1].stop < min(rounds[0].stop + self.lookahead, total):
            start = rounds[-1].stop if rounds else self.step
            rounds.append(self.sampler.deal(start, self.triggers.next_step(start)))
            self.engine.prefetch(rounds[-1])
        return rounds[0]

    def close(self) -> None:
        self.engine.close()

    def _has_steps_to_take(self) -> bool:
        return self.step < self.triggers.total_steps and not self.plateau.early_stop(self.step)

    def _train_round(self) -> None:
        dealt = self.next_round()
        self._dealt.popleft()
        self.clock.lap(Column.DATA)
        with self.memory_limit():
            results = self.engine.train(dealt, self._add_requests)
        self._record(results)
        self.step = dealt.stop

    def _validate_and_save(self, due: Due) -> Outcome | None:
        """Validate and save as far as that is due. Returns how the run ends, if it does."""
        self.context.beat(Phase.WAITING)
        self._catch_up()
        if due.validate and self.checkpoints.guards_validation and not (due.signal or due.diverged):
            self._save_before_validation(due)
        metrics = self._validate(due) if due.validate else {}
        if metrics:
            self.plateau.observe(self.step, metrics)
            if self.plateau.restores_best and self.checkpoints.is_best(self.checkpoints.score(metrics)):
                self._answer_prompts()  # these weights may be the final ones, and will be gone by the end
        outcome = self.plateau.early_stop(self.step) or self.triggers.outcome(self.step, due)
        with self.metrics.timing("checkpoint_seconds"):
            if self.checkpoints.enabled:
                self._save(due, metrics, outcome)
            self.group.barrier()  # so that rank 0's writing is not taken for waiting in the next step
        self.context.beat(Phase.WORKING)
        self._flush()
        return outcome

    def _save_before_validation(self, due: Due) -> None:
        """Validation, `metrics` and `preview` may fail, and must not take the training with them."""
        with self.metrics.timing("checkpoint_seconds"):
            if self.checkpoints.should_guard(self.step, due.save or due.out_of_time):
                self.checkpoints.save(self.step, *self.state.capture(self.step, False), provisional=True)
            if self.step == self.triggers.total_steps:
                self._write_final()
            self.group.barrier()  # no worker may fail before rank 0 has written

    def _validate(self, due: Due, total: Total = "validation_seconds") -> dict[str, float] | None:
        """Returns None if the run is stopping, and then owes this validation to its resume."""
        with self.metrics.timing(total):
            metrics = None if due.signal or due.diverged else self.validator.validate()
            if metrics:
                finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
                self.events.announce(
                    Validated(
                        step=self.step,
                        seconds=self.metrics.train_seconds,
                        metrics=finite,
                        confusion=self.validator.confusion,
                    )
                )
            if metrics is not None:
                self.events.announce(*self.validator.preview(self.step))
        self.triggers.validated()
        self.context.beat(Phase.WAITING)
        if metrics is None:
            due.signal = max(self.group.gather(self.context.stop_signal))
        return metrics

    def _save(self, due: Due, metrics: dict[str, float] | None, outcome: Outcome | None) -> None:
        score = self.checkpoints.score(metrics or {})
        keep = bool(due.save or outcome or self.checkpoints.is_best(score))
        if self.checkpoints.is_provisional(self.step):
            _, state = self.state.capture(self.step, metrics is not None)
            self.checkpoints.amend(self.step, state, score, keep)
        elif keep:
            self.checkpoints.save(self.step, *self.state.capture(self.step, metrics is not None), score)
        if keep:
            self.triggers.saved()
        if outcome and outcome.reason in ("completed", "diverged"):
            frozen = self.state.frozen_file
            if not (self.plateau.ends_with_best and self.checkpoints.write_best_as_final(frozen)):
                self._write_final()
        if outcome:
            self.checkpoints.wait()

    def _write_final(self) -> None:
        if not self.checkpoints.has_final(self.step):
            files, extra = self.engine.weight_files(), extra_state(self.state.model)
            self.checkpoints.write_final(self.step, files, extra, self.state.frozen_file)

    def _catch_up(self) -> None:
        """Bring rank 0 the seconds and events that no sync has carried yet, and all workers one model."""
        stats = StepStats()
        self.clock.resolve()
        self.clock.report(stats)
        self.metrics.add_seconds(np.array([self.group.gather(stats.row[SECONDS])]))
        self._flush()
        self.events.flush()
        self.engine.realign()

    def _start_clocks(self) -> None:
        self.context.beat(self.next_phase)
        self.next_phase = Phase.WORKING
        self.clock.restart()
        self._last_recorded = time.perf_counter()

    def _add_requests(self, stats: StepStats) -> None:
        self.clock.report(stats)
        self.triggers.request(stats)
        self.metrics.report_memory(stats)
        stats.row[Column.EVENTS] = self.events.pending

    def _record(self, results: Iterable[RoundResult]) -> None:
        now = time.perf_counter()
        seconds, self._last_recorded = now - self._last_recorded, now
        self.metrics.add_train_seconds(seconds)
        self.monitor.add_seconds(seconds)
        for result in results:
            self.sampler.report(result.table, result.multiplier)
            self.triggers.observe(result)
            self.metrics.observe(result)
            self.monitor.observe(result)
            self.events.announce(*self.split_warnings.after_round(result))
        if self.metrics.flush_due:
            self._flush()
        self.clock.lap(Column.OPTIMIZER)

    def _flush(self) -> None:
        self.metrics.flush(self._progress_fields)
        self.events.send(*self.split_warnings.during_training())
        self.checkpoints.check()

    def _progress_fields(self) -> dict[str, Any]:
        scaler, scalers = self.engine.scaler_stats()
        return {"scaler": scaler, "scalers": scalers, "anchor": self.sampler.anchor, **self.monitor.window()}

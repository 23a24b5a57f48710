"""The training loop."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from mpt.devices.local import MemoryGauge
from mpt.distributed.post import Post
from mpt.training.agenda import Agenda, Due
from mpt.training.columns import Column
from mpt.training.notices import Notices
from mpt.training.pauses import Pauses
from mpt.training.rounds import Round, Synced
from mpt.training.trainer import Trainer
from mpt.worker.context import Phase
from mpt.worker.job import Outcome

# Steps planned ahead for each loader process, so that prefetching survives a changing split.
LOOKAHEAD = 2


class Loop:
    def __init__(self, trainer: Trainer, step: int) -> None:
        job, materials = trainer.job, trainer.materials
        self._trainer, self._clock, self._life = trainer, trainer.stepper.clock, trainer.stepper.life
        self._agenda = Agenda(
            job.config,
            self._life,
            trainer.group.rank == 0,
            job.began_at or job.launched_at,
            materials.order.steps_per_epoch,
            materials.total_steps,
        )
        self.pauses = Pauses(trainer, self._agenda, self.flush)
        self._notices = Notices(trainer)
        self._gauge = MemoryGauge(materials.device)
        self._memory = self._gauge.read()
        self._step = self._planned = step
        self._rounds: deque[Round] = deque()
        self._lookahead = LOOKAHEAD * max(result.plan.loader_workers for result in trainer.results)
        self._mark = 0.0

    def run(self, validation_owed: bool, after_round: Callable[[], None]) -> Outcome:
        policy, agenda = self._trainer.policy, self._agenda
        outcome = None
        if validation_owed or self._step == agenda.total_steps:
            outcome = self.pauses.take(self._step, Due(validate=validation_owed))
        while outcome is None:
            self._start_clocks()
            while True:
                self._take_round()
                after_round()
                if agenda.pauses_at(self._step):
                    break
            self._account(policy.settle())
            outcome = self.pauses.take(self._step, agenda.take(self._step))
        self._notices.conclude()
        return outcome

    def rehearse(self) -> None:
        """One round and one batch of validation, for `mpt check`."""
        self._start_clocks()
        self._take_round()
        self._account(self._trainer.policy.settle())
        self.pauses.validator.validate(most_batches=1)
        self.flush()
        self._trainer.stepper.mail.deliver()

    def upcoming(self) -> Round:
        trainer, rounds = self._trainer, self._rounds
        while not rounds or self._planned < min(rounds[0].stop + self._lookahead, self._agenda.total_steps):
            planned = trainer.planner.plan(self._planned, self._agenda.limit(self._planned))
            for task in planned.tasks:
                trainer.stepper.accumulator.queue(task)
            rounds.append(planned)
            self._planned = planned.stop
        return rounds[0]

    def _take_round(self) -> None:
        planned = self.upcoming()
        self._rounds.popleft()
        self._clock.lap(Column.DATA)
        self._account(self._trainer.policy.run(planned, self._sign))
        self._step = planned.stop

    def flush(self) -> None:
        self._trainer.ledger.flush(self._describe)
        self._memory = self._gauge.read()
        self.pauses.keeper.check()

    def _start_clocks(self) -> None:
        compiling = self._trainer.job.config.train.compile and not self._mark
        self._life.beat(Phase.EXEMPT if compiling else Phase.WORKING)
        self._clock.restart()
        self._mark = time.perf_counter()

    def _sign(self, post: Post) -> None:
        self._clock.tell(post)
        self._agenda.ask(post)
        post.row[Column.MAIL] = self._trainer.stepper.mail.waiting
        post.row[Column.MEMORY], post.row[Column.PEAK_MEMORY] = self._memory

    def _account(self, ended: Iterable[Synced]) -> None:
        trainer = self._trainer
        now = time.perf_counter()
        seconds, self._mark = now - self._mark, now
        trainer.ledger.totals.train_seconds += seconds
        self._notices.spend(seconds)
        for synced in ended:
            trainer.planner.report(synced.table, synced.multiplier)
            self._agenda.hear(synced.table, synced.stuck)
            trainer.ledger.note(synced)
            self._notices.watch(synced)
            if trainer.ema:
                trainer.ema.follow(synced.updates)
        if trainer.ledger.flush_due:
            self.flush()
        self._clock.lap(Column.OPTIMIZER)

    def _describe(self) -> dict[str, Any]:
        scaler, scalers = self._trainer.policy.scalers()
        fields: dict[str, Any] = {
            "scaler": scaler,
            "scalers": scalers,
            "anchor": self._trainer.planner.anchor,
        }
        if fields["anchor"] is not None:
            # An epoch's end cuts a window short, which says nothing of the run.
            usual = self._notices.usual_window
            fields |= {"window_samples": usual[0], "effective_batch": usual[1]}
        return fields

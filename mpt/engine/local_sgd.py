"""Local SGD, for the el-che policy: each worker takes steps on its own, then the weights are averaged."""

import math
from collections import deque
from dataclasses import astuple, dataclass, field, fields
from typing import Any, cast

import numpy as np
from torch import Tensor

from mpt.distributed.averaging import Averager
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.step_stats import MEANS, SCALER, USED, Column, StepStats
from mpt.engine.base import Engine, EngineState, ScalerStats, optimizer_file
from mpt.engine.clock import Clock
from mpt.engine.rounds import Round, RoundResult
from mpt.engine.state.local import LocalState
from mpt.engine.step import AddRequests
from mpt.precision.scale_rule import ScalerStatistics


@dataclass
class LocalSGD(Engine):
    """Each worker has its own optimizer and loss scaler. The average weighs each by the work it did."""

    _state: LocalState
    _averager: Averager
    _clock: Clock
    _in_flight: Round | None = None
    _work: float = 0.0  # since the last full average
    _table: np.ndarray = field(default_factory=lambda: np.zeros((0, USED)))

    def train(self, dealt: Round, add_requests: AddRequests) -> list[RoundResult]:
        stats = self._step_through(dealt)
        add_requests(stats)
        return self._sync(dealt, stats)

    def finish_syncs(self) -> list[RoundResult]:
        if self._in_flight is None:
            return []
        stats = StepStats()
        stats.row[Column.WORK] = self._work
        return self._sync(None, stats)

    def realign(self) -> None:
        super().realign()
        self._state.realign_ema()

    def scaler_stats(self) -> tuple[ScalerStats | None, list[ScalerStats | None]]:
        names = [each.name for each in fields(ScalerStatistics)]
        each: list[Any] = [
            {n: v if n == "loss_scale" else int(v) for n, v in zip(names, row, strict=True)}
            if any(row)
            else None
            for row in self._table[:, SCALER].tolist()
        ]
        present = [own for own in each if own]
        if not present:
            return None, each
        counts = {name: sum(own[name] for own in present) for name in names}
        return {**counts, "loss_scale": min(own["loss_scale"] for own in present)}, each

    def state_dict(self) -> EngineState:
        state = super().state_dict()
        own = cast(dict[str, Tensor], state.files.pop("optimizer"))
        for rank in range(self._group.size):
            state.files[optimizer_file(rank)] = self._group.collect(own if rank == self._group.rank else {})
        state.values["own_state"] = True
        return state

    def close(self) -> None:
        self._averager.close()
        super().close()

    def _load_optimizer(self, checkpoint: CheckpointReader) -> list[dict[str, Any]]:
        workers, own = checkpoint.state["workers"], self._group.rank
        if not checkpoint.state["own_state"] or len(workers) != self._group.size:
            return super()._load_optimizer(checkpoint)
        for rank, worker in enumerate(workers):
            tensors = checkpoint.tensors(optimizer_file(rank))
            if rank == own:
                self._state.load_optimizer_state(worker["optimizer"], tensors)
            deque(tensors, maxlen=0)  # every worker takes part in reading every file
        return [workers[own]]

    def _step_through(self, dealt: Round) -> StepStats:
        stepper, stats = self._stepper, StepStats()
        row = stats.row
        for batch in dealt.batches:
            done = stepper.step(batch.step + 1, [batch], [len(batch.indices)], self._schedule(batch.step))
            row[Column.SKIPPED] += done.skipped
            row[Column.LOADED] += done.table[0, Column.LOADED]
            if math.isfinite(done.table[0, Column.LOSS]):
                row[MEANS] += done.table[0, MEANS]
            if done.applied:
                row[Column.WORK] += len(batch.indices)
                row[Column.UPDATES] += 1
                row[Column.NORM] += done.grad_norm
        row[Column.NON_FINITE_STREAK] = stepper.non_finite_streak
        row[Column.DRIFT] = self._averager.drift
        row[Column.TRANSFER] = self._averager.transfer_seconds
        if stepper.scaler:
            row[SCALER] = astuple(stepper.scaler.statistics)
        self._work += row[Column.WORK]
        self._clock.lap(Column.OPTIMIZER)
        self._clock.resolve()
        return stats

    def _sync(self, dealt: Round | None, stats: StepStats) -> list[RoundResult]:
        ended = []
        with self._clock.syncing():
            if self._in_flight:
                ended.append(self._result(self._in_flight, self._averager.receive()))
            self._in_flight = dealt if dealt and dealt.overlap else None
            if self._in_flight:
                self._averager.send(stats)
            else:
                table, self._work = self._averager.average(stats), 0.0
                ended += [self._result(dealt, table)] if dealt else []
            self._state.weights_changed()
        for result in ended:
            self._state.update_ema(result.updates)
        return ended

    def _result(self, dealt: Round, table: np.ndarray) -> RoundResult:
        self._table = table
        totals = table.sum(axis=0)
        batches = totals if dealt.whole else table.max(axis=0)
        scales = table[:, Column.SCALER]
        return RoundResult(
            dealt,
            table,
            multiplier=self._schedule(dealt.stop - 1),
            grad_norm=totals[Column.NORM] / totals[Column.UPDATES] if totals[Column.UPDATES] else math.nan,
            updates=int(batches[Column.UPDATES]),
            skipped=int(batches[Column.SKIPPED]),
            non_finite_streak=int(table[:, Column.NON_FINITE_STREAK].max()),
            scale=float(scales[scales > 0].min()) if scales.any() else None,
        )

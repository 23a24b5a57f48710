"""Early in a run: how much faster all workers are than the fastest one would be alone."""

import numpy as np

from mpt.distributed.step_stats import Column
from mpt.engine.rounds import RoundResult
from mpt.runs.events import Gain
from mpt.runs.findings.speed import workers_override
from mpt.training.plan import RunPlan

# Both of (rounds, seconds) pass before measuring, while shares and windows settle, and again while measuring.
SETTLE, MEASURE = (8, 0.5), (12, 2.0)
LONGEST_SECONDS = 60.0
UNEQUAL = 1.3


class SpeedupEstimate:
    """With `divides_update`, a worker updates only a part of the weights, where alone it would update all."""

    def __init__(self, policy: str, plan: RunPlan, divides_update: bool) -> None:
        self._policy, self._divides_update = policy, divides_update
        self._plans, self._fixed = plan.workers, np.array(plan.fixed_seconds)
        self._settled = False
        self._told = len(plan.workers) == 1 or bool(plan.cuts)  # no stage could run alone
        self._restart()

    def _restart(self) -> None:
        self._rounds = self._batches = self._step = 0
        self._seconds = 0.0
        self._table = np.zeros((len(self._plans), Column.MEMORY))

    def observe(self, result: RoundResult, seconds: float) -> list[Gain]:
        """`seconds` is the wall time since the last call."""
        if self._told:
            return []
        self._rounds += 1
        self._seconds += seconds
        self._step = result.round.stop
        self._batches += result.round.stop - result.round.start
        self._table = self._table + result.table[:, : Column.MEMORY]
        rounds, span = MEASURE if self._settled else SETTLE
        if (self._rounds < rounds or self._seconds < span) and self._seconds < LONGEST_SECONDS:
            return []
        if self._settled:
            return self.conclude()
        self._settled = True
        self._restart()
        return []

    def conclude(self) -> list[Gain]:
        """Say it now, if a short run has measured enough to."""
        if self._told or not self._settled or self._rounds < 3:
            return []
        self._told = True
        alone = self._seconds_alone()
        best = int(alone.argmin())
        # Rank 0 stays the yardstick unless another is clearly faster.
        best = 0 if alone[0] < 1.05 * alone[best] else best
        ratio = float(alone[best] / self._seconds)
        message = f"{len(self._plans)} workers: about {ratio:.2f}× rank {best} alone"
        fix = self._faster(alone, best) if ratio < 1 else None
        return [Gain(step=self._step, ratio=ratio, alone_rank=best, message=message, fix=fix)]

    def _seconds_alone(self) -> np.ndarray:
        """What the measured batches would have taken each worker on its own."""
        table = self._table
        share, passes = table[:, Column.UNITS] / table[:, Column.UNITS].sum(), table[:, Column.BATCHES]
        with np.errstate(all="ignore"):
            compute = table[:, Column.DATA] + table[:, Column.COMPUTE]
            fixed = np.minimum(self._fixed * passes, 0.9 * compute)
            optimizer = table[:, Column.OPTIMIZER]
            alone = (compute - fixed) / share + fixed / passes * self._batches
            alone += optimizer / share if self._divides_update else optimizer / passes * self._batches
        return np.where(share > 0, alone, np.inf)

    def _faster(self, alone: np.ndarray, best: int) -> str:
        policy = self._policy
        sync = self._table[:, Column.SYNC].min()
        if policy != "el-che" and sync > self._seconds - alone[best] / (1 + 0.5 * alone[best] / alone.max()):
            return "distributed.policy=el-che"
        if policy == "ddp" and alone.max() > UNEQUAL * alone[best] and alone.max() < 10 * alone[best]:
            return "distributed.policy=balanced"
        return workers_override([self._plans[best]])

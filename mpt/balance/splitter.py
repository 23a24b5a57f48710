"""Splitting each batch so that all workers finish their parts together."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median_high
from typing import Any

import numpy as np

from mpt.balance.cost import CONFIRMATIONS, CostModel
from mpt.balance.samples import deal_by_cost
from mpt.balance.shares import hinted_speeds, padded_shares, split_batch

MIN_SHARE = 0.05
MIN_GAIN = 0.02  # of a step's time, for the shares to move at all
READINGS_TO_JUDGE = 6  # so that warm-up alone leaves nobody idle
FIRST_REST, LONGEST_REST = 16, 1024  # steps between an idle worker's trials


@dataclass
class _Rest:
    """When an idle worker is tried again. Each trial in vain doubles the wait."""

    length: int = FIRST_REST
    steps: int = 0

    def tick(self) -> bool:
        """Whether the next step is a trial."""
        self.steps += 1
        trial = self.steps > self.length
        if self.steps == self.length + CONFIRMATIONS:
            self.length, self.steps = min(2 * self.length, LONGEST_REST), 0
        return trial


@dataclass
class _Plan:
    shares: list[float]
    totals: list[float] = field(default_factory=list)  # units in each of the latest batches
    batch_size: int = 0


class BatchSplitter:
    """Shares of a batch by measured speed, from a cost model with a fixed part and a part per sample.

    Counts are multiples of `quantum` where the batch allows it, and none is between 0 and `minimum`.
    `fixed_seconds` is each worker's fixed cost a step, if known; it is fitted as shares vary. The first
    shares follow `speed_hint`, or else `speeds`, in units a second.
    """

    def __init__(
        self,
        workers: int,
        *,
        minimum: int = 1,
        quantum: int = 1,
        fixed_seconds: Sequence[float] | None = None,
        speed_hint: tuple[int, float] | None = None,
        speeds: Sequence[float] | None = None,
    ) -> None:
        if min(workers, minimum, quantum) < 1:
            raise ValueError("workers, minimum and quantum must each be at least 1")
        if fixed_seconds is None:
            fixed_seconds = [0.0] * workers
        if len(fixed_seconds) != workers:
            raise ValueError(f"expected fixed_seconds for each of {workers} workers")
        self._minimum = minimum
        self._quantum = quantum
        self._costs = [CostModel(fixed if 0 < fixed < math.inf else 0.0) for fixed in fixed_seconds]
        self._rests = [_Rest() for _ in range(workers)]
        if speed_hint or not speeds:
            speeds = hinted_speeds(workers, speed_hint)
        else:  # the first step, which pays for fresh memory, is then one reading among others
            for cost, speed in zip(self._costs, speeds, strict=True):
                cost.rate = speed
        self._plan = _Plan([speed / sum(speeds) for speed in speeds])

    @property
    def shares(self) -> list[float]:
        """Each worker's share of the work. They sum to 1, and an idle worker's is 0."""
        return list(self._plan.shares)

    def split(self, size: int, lengths: Sequence[int] | None = None) -> list[int]:
        """Counts of consecutive samples for the next step, by rank.

        With `lengths`, sorted longest first, what is shared out is padded tokens: count × longest.
        """
        if len(self._costs) == 1:
            return [size]
        shares = self._next_shares(size)
        if lengths is not None and size:
            shares = padded_shares(shares, lengths)
        least = -(-self._minimum // self._quantum)
        quantum = self._quantum
        if size < least * quantum * len(shares):
            quantum, least = 1, self._minimum
        counts = [quantum * count for count in split_batch(shares, size // quantum, least)]
        counts[shares.index(max(shares))] += size % quantum
        return counts

    def deal(self, costs: np.ndarray) -> list[np.ndarray]:
        """The positions in `costs` for each rank at the next step. What is shared out is their sum."""
        return deal_by_cost(costs, self._next_shares(len(costs)), self._minimum)

    def report(self, units: Sequence[float], seconds: Sequence[float]) -> None:
        """Take one step's work and compute time, by rank. A zero or non-finite reading is ignored."""
        if not len(units) == len(seconds) == len(self._costs):
            raise ValueError(f"expected units and seconds for each of {len(self._costs)} workers")
        total = 0.0
        for cost, done, took in zip(self._costs, units, seconds, strict=True):
            if 0 < done < math.inf and 0 < took < math.inf:
                cost.read(float(done), float(took))
                total += float(done)
        if total and len(self._costs) > 1:
            self._plan.totals = [*self._plan.totals[-4:], total]
            self._replan(median_high(self._plan.totals))

    def predict(self, rank: int, units: float) -> float | None:
        """The seconds that a worker would take over that much work; None until it has been measured."""
        return self._costs[rank].predict(units)

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": asdict(self._plan),
            "costs": [asdict(cost) for cost in self._costs],
            "rests": [asdict(rest) for rest in self._rests],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["costs"]) != len(self._costs):
            raise ValueError(f"the state is of {len(state['costs'])} workers, not {len(self._costs)}")
        self._plan = _Plan(**state["plan"])
        self._costs = [CostModel(**cost) for cost in state["costs"]]
        self._rests = [_Rest(**rest) for rest in state["rests"]]

    def _next_shares(self, size: int) -> list[float]:
        """The shares of the next step, at which an idle worker may be due for a trial."""
        self._plan.batch_size = max(self._plan.batch_size, size)
        if all(shares := self._plan.shares):
            return shares
        rests = zip(shares, self._rests, strict=True)
        return [share or (self._least_share() if rest.tick() else 0.0) for share, rest in rests]

    def _least_share(self) -> float:
        """Enough work to stay measured, and no less than a split can really hand out."""
        workers, size = len(self._costs), self._plan.batch_size
        smallest = self._minimum / size if size else 0.0
        return min(max(min(MIN_SHARE, 0.5 / workers), smallest), 1 / workers)

    def _replan(self, total: float) -> None:
        # Each worker as (fixed seconds, seconds for the whole batch). An unmeasured one is taken as slow.
        slowest = min(cost.rate for cost in self._costs if cost.rate)
        lines = [(cost.fixed, total / (cost.rate or slowest)) for cost in self._costs]
        least, old = self._least_share(), self._plan.shares
        # Those who take longest over the least share are the first to be held to it, or left idle.
        ranks = sorted(range(len(lines)), key=lambda rank: lines[rank][0] + lines[rank][1] * least)
        new, left = [0.0] * len(lines), 1.0
        pace = sum(1 / whole for _, whole in lines)
        head_start = sum(fixed / whole for fixed, whole in lines)
        while len(ranks) > 1:
            rank = ranks[-1]
            fixed, whole = lines[rank]
            if fixed + whole * least <= (left + head_start) / pace:
                break
            ranks.pop()
            pace = sum(1 / lines[other][1] for other in ranks)
            head_start = sum(lines[other][0] / lines[other][1] for other in ranks)
            margin = 1 + MIN_GAIN if old[rank] else 1 - MIN_GAIN
            helps = fixed + whole * least < (left + head_start) / pace * margin
            if helps or self._costs[rank].readings < READINGS_TO_JUDGE:
                new[rank] = least
                left -= least
        for rank in ranks:
            new[rank] = max(((left + head_start) / pace - lines[rank][0]) / lines[rank][1], least)

        early = min(cost.readings for cost in self._costs) <= CONFIRMATIONS
        if early or _step_seconds(lines, new) < _step_seconds(lines, old) * (1 - MIN_GAIN):
            scale = sum(new)
            self._plan.shares = [share / scale for share in new]
            for rank, share in enumerate(new):
                if share > least:
                    self._rests[rank] = _Rest()


def _step_seconds(lines: Sequence[tuple[float, float]], shares: Sequence[float]) -> float:
    return max(fixed + whole * share for (fixed, whole), share in zip(lines, shares, strict=True) if share)

"""Cutting a model's blocks into pipeline stages, by each device's speed and within its memory."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from mpt.memory.planner.budget import Budgets, Roles
from mpt.memory.planner.step_time import Assignment, pass_seconds, step_cost
from mpt.worker.memory_plan import Role

PRECISION = 1.005  # to which the slowest stage's time is brought down


def cut_stages(budgets: Budgets) -> dict[int, Assignment]:
    """Return the stages with the shortest step, first to last, or none if no cut fits.

    They follow the devices' order if that fits. Else the smallest device goes first, so that the largest
    keeps the activations of a single pass.
    """
    by_memory = sorted(budgets, key=lambda index: budgets[index].device.memory_bytes)
    is_fixed = by_memory == list(budgets) or any(budget.device.blocks for budget in budgets.values())
    return _cut(budgets) or ({} if is_fixed else _cut({index: budgets[index] for index in by_memory}))


def _cut(budgets: Budgets) -> dict[int, Assignment]:
    workload = next(iter(budgets.values())).workload
    cuts = [
        {
            index: Assignment(budgets[index].device, role, size, workload.passes(workload.batch_size, size))
            for index, role in reversed(roles.items())
        }
        for size in _pass_sizes(budgets)
        if (roles := _Cutter(budgets, size).balanced())
    ]
    return min(cuts, key=lambda cut: step_cost(workload, cut).seconds, default={})


def _pass_sizes(budgets: Budgets) -> Iterator[int]:
    """Yield the sizes to try. Small passes keep the stages busy, and large ones read the weights less."""
    workload = next(iter(budgets.values())).workload
    if given := [budget.smallest_pass for budget in budgets.values() if budget.users_limit]:
        yield min(given)
        return
    size = min(workload.min_micro_batch_size, workload.batch_size)
    yield size
    while (size := 2 * size) <= workload.as_longest(workload.batch_size) / 2:
        yield size


class _Cutter:
    def __init__(self, budgets: Budgets, pass_size: int) -> None:
        self._budgets, self._size = budgets, pass_size
        self._workload = next(iter(budgets.values())).workload
        self._count = len(self._workload.model.blocks)
        self._known: dict[tuple[int, int, int, int], tuple[Role | None, float]] = {}

    def balanced(self) -> Roles:
        """Return the cut whose slowest stage is fastest, found by bisecting that stage's time."""
        if not (best := self._within(math.inf)):
            return {}
        low, high = 0.0, self._slowest(best)
        while high > low * PRECISION and high > 1e-9:
            middle = (low + high) / 2
            if found := self._within(middle):
                best, high = found, self._slowest(found)
            else:
                low = middle
        return best

    def _slowest(self, roles: Roles) -> float:
        return max(self._stage(i, r.first_block, r.blocks, r.later_stages)[1] for i, r in roles.items())

    def _within(self, seconds: float) -> Roles:
        """Return a cut in which no stage takes longer than `seconds` over a pass, or none.

        From the last device to the first, each takes all the blocks that it can, unless it is left out.
        A stage's memory depends on the number of later stages, so the best cut so far is kept for each.
        """
        cuts: dict[int, Roles] = {0: {}}
        for index in reversed(list(self._budgets)):
            following = dict(cuts) if self._budgets[index].device.optional else {}
            for later, roles in cuts.items():
                role, rival = (
                    self._longest(index, self._left(roles), later, seconds),
                    following.get(later + 1),
                )
                if role and (rival is None or role.first_block < self._left(rival)):
                    following[later + 1] = roles | {index: role}
            cuts = following
        whole = [roles for roles in cuts.values() if not self._left(roles)]
        return min(whole, key=len, default={})

    def _left(self, roles: Roles) -> int:
        """Return how many blocks, at the start of the model, no stage has yet."""
        return min((role.first_block for role in roles.values()), default=self._count)

    def _longest(self, index: int, end: int, later: int, seconds: float) -> Role | None:
        """Return the device's longest stage that ends at block `end`, fits, and is fast enough."""
        device, (leading, trailing) = self._budgets[index].device, self._workload.model.idle_blocks
        earlier = [
            self._budgets[each].device for each in takewhile(lambda each: each != index, self._budgets)
        ]
        reserved = sum(each.blocks or 1 for each in earlier if not each.optional)
        # Every stage needs a block that runs.
        starts = range(max(reserved, leading + 1), min(end, self._count - trailing))

        # One stage is no pipeline, and serves only where there is no other mode.
        may_be_first = end > 0 and not reserved and (later > 0 or len(self._workload.modes) == 1)

        def serves(start: int) -> bool:
            role, taken = self._stage(index, start, end - start, later)
            return role is not None and taken <= seconds

        if device.blocks:
            start = end - device.blocks
            found = (start in starts or (start == 0 and may_be_first)) and serves(start)
        elif may_be_first and serves(0):
            start, found = 0, True
        else:
            place = bisect.bisect_left(starts, True, key=serves)
            start, found = starts.start + place, place < len(starts)
        return self._stage(index, start, end - start, later)[0] if found else None

    def _stage(self, index: int, start: int, blocks: int, later: int) -> tuple[Role | None, float]:
        """Return the fastest role that fits, if any does, and the time of its pass."""
        key, budget, model = (index, start, blocks, later), self._budgets[index], self._workload.model
        if key not in self._known:
            base = Role(sharding="pipeline", first_block=start, blocks=blocks, later_stages=later)
            base = replace(base, state_share=model.run_by(base).trainable / max(1, model.whole.trainable))
            role = next((each for each in budget.roles(base) if budget.spare(each, self._size) >= 0), None)
            taken = pass_seconds(self._workload, budget.device, role, self._size) if role else math.inf
            self._known[key] = role, taken
        return self._known[key]

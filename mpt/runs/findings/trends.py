"""Rules about what changed as the run went on: a worker's speed, and its memory."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from mpt.runs import units
from mpt.runs.events import Severity
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run
from mpt.runs.timing import Pace, current_history, slices

_STRETCHES = 16
_SLOWED = 1.5
_LEAK_BYTES, _LEAK_SHARE = 64 << 20, 0.1
# Where passes differ in shape, the allocator's heap grows for the first steps, by up to a fifth.
_EARLY_STEPS, _EARLY_LEAK_SHARE = 20, 0.5


def slowed_workers(run: Run) -> Iterator[Finding]:
    paces = slices(current_history(run), _STRETCHES)
    if run.started is None or len(paces) < 7:
        return
    for plan in run.started.workers:
        # The few samples of a worker that is left idle show its fixed cost, and not its speed.
        least = 0.1 / len(run.started.workers)
        working = [
            p for p in paces if plan.rank in p.workers and p.workers[plan.rank].samples > least * p.samples
        ]
        if finding := _slowed(plan.rank, working, run.started.policy):
            yield finding


def _slowed(rank: int, paces: list[Pace], policy: str) -> Finding | None:
    costs = [_sample_cost(pace, rank) for pace in paces]
    # It must have stayed slow to the end, and slower than at any time before but for one stall.
    cuts = [
        cut
        for cut in range(3, len(costs) - 2)
        if min(costs[cut:]) > 1.25 * sorted(costs[:cut])[-2] and costs[cut] > 0
    ]
    if not cuts:
        return None
    cut = max(cuts, key=lambda cut: costs[cut] / (costs[cut - 1] or costs[cut]))
    before, after = median(costs[:cut]), median(costs[cut:])
    if not before or after < _SLOWED * before:
        return None
    slower = after / before
    late_steps = sum(pace.steps for pace in paces[cut:])
    step_before, step_after = (
        median(pace.step_seconds for pace in part) for part in (paces[:cut], paces[cut:])
    )
    if step_after < 1.05 * step_before:
        return None  # its share shrank because another sped up, so its fixed cost weighs more
    cost = (step_after - step_before) * late_steps
    changes = [_change(other, paces[:cut], paces[cut:]) for other in paces[-1].workers if other != rank]
    peers = [change for change in changes if change]
    alone_in_it = bool(peers) and slower >= _SLOWED * max(1.0, min(peers))
    severity: Severity = "warning" if cost >= (2 if alone_in_it else 60) else "info"
    step = paces[cut].first_step
    others = ", while the others kept their speed" if alone_in_it else ""
    message = (
        f"Rank {rank} slowed down {slower:.1f}× near step {step:,}, from {units.duration(before)} a sample "
        f"to {units.duration(after)}{others}. This cost {units.duration(cost)}. Look for another process on "
        "its device, or for thermal throttling."
    )
    fix = "distributed.policy=balanced" if alone_in_it and policy == "ddp" else None
    return Finding(severity, "slowed-down", message, fix, rank, step, cost, evidence={"slowdown": slower})


def _sample_cost(pace: Pace, rank: int) -> float:
    worker = pace.workers[rank]
    return worker.compute / worker.samples if worker.samples else 0.0


def _change(rank: int, before: list[Pace], after: list[Pace]) -> float | None:
    old, new = (median(_sample_cost(pace, rank) for pace in part) for part in (before, after))
    return new / old if old else None


def growing_memory(run: Run) -> Iterator[Finding]:
    whole = current_history(run)
    history = whole[len(whole) // 5 :]  # caches and the allocator fill up at first
    if run.started is None or len(history) < 8:
        return
    for plan in run.started.workers:
        rows = [(e.step, w.memory_bytes) for e in history for w in e.workers if w.rank == plan.rank]
        if len(rows) < 8:
            continue
        quarters = np.array([np.median(part, axis=0) for part in np.array_split(np.array(rows), 4)])
        steps, sizes = quarters.T
        grown = sizes[-1] - sizes[0]
        steady = np.diff(sizes).min() > 0.15 * grown
        share = _EARLY_LEAK_SHARE if steps[0] - whole[0].step < _EARLY_STEPS else _LEAK_SHARE
        if grown < max(_LEAK_BYTES, share * sizes[0]) or not steady or steps[-1] == steps[0]:
            continue
        per_step = float(grown / (steps[-1] - steps[0]))
        message = (
            f"Rank {plan.rank}'s memory keeps growing, by {units.memory(per_step)} a step: from "
            f"{units.memory(rows[0][1])} at step {rows[0][0]:,} to {units.memory(rows[-1][1])} at step "
            f"{rows[-1][0]:,}. Look in your model, step and dataset for a list or a cache that keeps "
            "tensors; keep `.item()` or `.detach()` of a loss, never the loss."
        )
        yield Finding(
            "warning", "memory-growth", message, rank=plan.rank, evidence={"bytes_per_step": per_step}
        )


def exceeded_memory(run: Run) -> Iterator[Finding]:
    """A CPU worker's cap is enforced in its passes alone, so loading or saving can go past it."""
    for totals in run.workers:
        limit, peak = run.plans[totals.rank].memory_limit_bytes, totals.peak_memory_bytes
        # Over a resume the peak may be that of an earlier, larger limit.
        if limit and peak > limit and run.started and not run.started.resumed_from:
            message = (
                f"Rank {totals.rank} took {units.memory(peak)} at its peak, over its `memory` of "
                f"{units.memory(limit)}. Set-up, validating and saving are not held to it. "
                "Raise it, lower train.eval_batch_size, or keep less of the data in memory."
            )
            yield Finding("warning", "over-memory", message, rank=totals.rank)

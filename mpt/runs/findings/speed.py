"""Rules about lost time. Each predicts the step time that its fix would give."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mpt.runs import units
from mpt.runs.events import Severity, Started, WorkerPlan
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run
from mpt.runs.timing import Pace, typical_pace

# Less than this much training says nothing about speed.
_FEWEST_STEPS, _FEWEST_SECONDS = 8, 0.4
# A fix is mentioned from the first speed-up, and warned of from the second if it saves that many seconds.
_WORTH_SAYING, _WORTH_WARNING, _SECONDS_WORTH_WARNING = 1.15, 1.25, 2.0
_MOST_LOADERS = 8
_LOADER_MARGIN = 1.5  # loaders that only just keep up never refill their queue after a slow batch


@dataclass(frozen=True)
class _Remedy:
    code: str
    cause: str
    promise: str  # with a place for the speed-up
    fix: str | None
    step_seconds: float
    evidence: dict[str, float]
    rank: int | None = None


def speed_findings(run: Run) -> Iterator[Finding]:
    started, pace = run.started, typical_pace(run)
    if started is None or pace is None or pace.steps < _FEWEST_STEPS or pace.seconds < _FEWEST_SECONDS:
        return
    sharing = (
        (_uneven_stages,) if started.sharding == "pipeline" else (_slow_worker, _sync_bound, _unpaid_worker)
    )
    remedies = [rule(run, started, pace) for rule in (*sharing, _data_bound)]
    idle = list(_idle_workers(started, pace))
    for remedy in filter(None, remedies):
        # An idle worker that costs little needs only one mention.
        worth = _WORTH_WARNING if idle and remedy.code == "unpaid-worker" else _WORTH_SAYING
        if pace.step_seconds >= worth * remedy.step_seconds:
            yield _weigh(remedy, pace, started.total_steps - started.step)
    yield from idle


def _weigh(remedy: _Remedy, pace: Pace, steps: int) -> Finding:
    speedup = pace.step_seconds / remedy.step_seconds
    cost = (pace.step_seconds - remedy.step_seconds) * steps
    severity: Severity = "warning" if speedup >= _WORTH_WARNING and cost >= _SECONDS_WORTH_WARNING else "info"
    promise = remedy.promise.replace("{}", f"about {speedup:.1f}× as fast", 1)
    message = (
        f"{remedy.cause} Over {units.plural(steps, 'step')}, that costs {units.duration(cost)}. {promise}"
    )
    return Finding(
        severity, remedy.code, message, remedy.fix, remedy.rank, None, cost, speedup, remedy.evidence
    )


def _slow_worker(run: Run, started: Started, pace: Pace) -> _Remedy | None:
    if started.policy != "ddp" or len(pace.workers) < 2:
        return None
    slow = max(pace.workers, key=lambda rank: pace.workers[rank].busy)
    fast = min(pace.workers, key=lambda rank: pace.workers[rank].busy)
    if not pace.workers[fast].speed or not pace.workers[slow].speed:
        return None
    balanced = pace.samples / sum(worker.speed for worker in pace.workers.values())
    saved = min(pace.workers[slow].busy - balanced, pace.workers[fast].wait)
    ratio = pace.workers[fast].speed / pace.workers[slow].speed
    waiting = pace.workers[fast].wait / pace.step_seconds
    return _Remedy(
        "slow-worker",
        f"Rank {fast} waits {waiting:.0%} of the time for {_named(run.plans[slow])}, which is {ratio:.1f}× "
        "slower and gets an equal share.",
        "Shares by speed keep the maths, and would be {}.",
        "distributed.policy=balanced",
        max(balanced, pace.step_seconds - saved),
        {"wait_share": waiting, "speed_ratio": ratio},
        slow,
    )


def _uneven_stages(run: Run, started: Started, pace: Pace) -> _Remedy | None:
    slow = max(pace.workers, key=lambda rank: pace.workers[rank].busy)
    blocks, busy = [plan.blocks for plan in started.workers], [own.busy for own in pace.workers.values()]
    if blocks[slow] < 2 or not all(busy):
        return None
    # Each stage's time is taken to grow with its blocks.
    even = sum(blocks) / sum(count / seconds for count, seconds in zip(blocks, busy, strict=True))
    idle = 1 - min(busy) / pace.step_seconds
    return _Remedy(
        "uneven-stages",
        f"The stage of {_named(run.plans[slow])} sets the pace, and another is idle {idle:.0%} of the time.",
        "Fewer `blocks` for it in distributed.workers would be {}, if the others have the memory for more.",
        None,
        pace.step_seconds * even / busy[slow],
        {"idle_share": idle},
        slow,
    )


def _sync_bound(run: Run, started: Started, pace: Pace) -> _Remedy | None:
    sync = min(worker.sync for worker in pace.workers.values())
    share = sync / pace.step_seconds
    if len(pace.workers) < 2 or not 0.25 <= share < 1:
        return None
    cause = f"Syncing over {started.link} takes {share:.0%} of the time"
    if started.sync_delay:
        cause += f", with a simulated delay of {units.duration(started.sync_delay)}"
    rest = pace.step_seconds - sync
    target = run.setting("distributed.el_che.overhead_target", 0.1)
    longest = run.setting("distributed.el_che.max_anchor", 200)
    epoch = started.steps_per_epoch or started.total_steps  # a window never outlasts one
    anchor = run.progress.anchor if run.progress else None
    if started.policy != "el-che":
        fix, fewer = "distributed.policy=el-che", min(longest, epoch)
        promise = "El Che syncs less often and could be {}, but it changes the maths: compare the losses."
    elif anchor and longest <= anchor < epoch:
        wanted = min(epoch, math.ceil(anchor * sync / rest / target))
        fix, fewer = f"distributed.el_che.max_anchor={wanted}", wanted / anchor
        cause += f", and the anchor is held at max_anchor, {anchor}"
        promise = "Longer windows could be {}, but let the workers drift further apart: compare the losses."
    else:
        return None
    predicted = rest + max(rest * target, sync / max(1, fewer))
    return _Remedy("sync-bound", cause + ".", promise, fix, predicted, {"sync_share": share})


def _data_bound(run: Run, started: Started, pace: Pace) -> _Remedy | None:
    rank = max(pace.workers, key=lambda rank: pace.workers[rank].data)
    data, loaders = pace.workers[rank].data, run.plans[rank].loader_workers
    share = data / pace.step_seconds
    if not 0.25 <= share < 1:
        return None
    rest = pace.step_seconds - data
    fetch = loaders * pace.step_seconds if loaders else data  # loaders that fall behind are never idle
    wanted = min(math.ceil(_LOADER_MARGIN * fetch / rest), max(_MOST_LOADERS, 2 * loaders))
    fix: str | None
    promise = "More loaders, if there are cores for them, would be {}."
    if started.train_samples is None:
        wanted = 1  # a stream has one reader
    fix, predicted = f"data.loader_workers={wanted}", max(rest, fetch / wanted)
    if wanted <= loaders:
        fix, predicted = None, rest
        promise = "A stream has one loader at most. With a faster source, or an indexed one, it could be {}."
    elif (spare := run.plans[rank].spare_cores) is not None and spare < wanted:
        promise = (
            "If loading waits for a disk or a network, more loaders would be {}. If it computes, make it "
            f"cheaper instead: this worker has {units.plural(spare, 'core')} to spare."
        )
    how = f"with {units.plural(loaders, 'loader')}" if loaders else "loading it in its own process"
    return _Remedy(
        "data-bound",
        f"Rank {rank} waits for data {share:.0%} of the time, {how}.",
        promise,
        fix,
        predicted,
        {"data_share": share, "fetch_seconds": fetch},
        rank,
    )


def _unpaid_worker(run: Run, started: Started, pace: Pace) -> _Remedy | None:
    best = max(pace.workers, key=lambda rank: pace.workers[rank].speed)
    worker = pace.workers[best]
    if len(pace.workers) < 2 or not worker.speed:
        return None
    others = [_named(run.plans[rank]) for rank in pace.workers if rank != best]
    # Both terms err on the slow side: a pass has a fixed cost, and workers may each step a slice.
    whole_step = started.policy != "el-che" and started.link == "shared memory"
    optimizer = worker.optimizer * (len(pace.workers) if whole_step else 1)
    untimed = max(0.0, pace.step_seconds - worker.busy - worker.optimizer - worker.wait - worker.sync)
    alone = pace.samples / worker.speed + optimizer + untimed
    one_host, host = _on_one_host(started), run.plans[best].host
    who = f"{others[0]} does not pay for itself" if len(others) == 1 else "the other workers do not pay"
    return _Remedy(
        "unpaid-worker",
        f"Under the policy {started.policy}, {who}: rank {best} spends "
        f"{(worker.wait + worker.sync) / pace.step_seconds:.0%} of the time waiting and syncing.",
        f"Rank {best} alone would be {{}}."
        + ("" if one_host else f" Train on {host} only, without --nnodes."),
        workers_override([run.plans[best]]) if one_host else None,
        alone,
        {"together_step_seconds": pace.step_seconds, "alone_step_seconds": alone},
        next(rank for rank in pace.workers if rank != best) if len(others) == 1 else None,
    )


def _idle_workers(started: Started, pace: Pace) -> Iterator[Finding]:
    fair = pace.samples / len(started.workers)
    idle = [plan for plan in started.workers if pace.workers[plan.rank].samples < 0.05 * fair]
    one_host = _on_one_host(started)
    fix = workers_override([plan for plan in started.workers if plan not in idle]) if one_host else None
    for plan in idle:
        share = pace.workers[plan.rank].samples / pace.samples
        message = (
            f"The run gains next to nothing from {_named(plan)}: it is so slow that it gets {share:.1%} "
            "of the samples in a typical step. Leaving it out frees its device."
        )
        yield Finding("info", "idle-worker", message, fix, plan.rank, evidence={"share": share})


def _on_one_host(started: Started) -> bool:
    """Whether the run has one host, so that `distributed.workers` names every worker."""
    return len({plan.host for plan in started.workers}) == 1


def _named(plan: WorkerPlan) -> str:
    simulated = f", simulated slowdown {plan.slowdown:g}×" if plan.slowdown != 1 else ""
    return f"rank {plan.rank} ({plan.device}{simulated})"


def workers_override(plans: list[WorkerPlan]) -> str:
    entries = []
    for plan in plans:
        entry = f'device: "{plan.device}", precision: {plan.precision}'
        entry += f", micro_batch_size: {plan.micro_batch_size}" if plan.micro_batch_size else ""
        entry += f", slowdown: {plan.slowdown:g}" if plan.slowdown != 1 else ""
        entries.append(f"{{{entry}}}")
    return f"distributed.workers='[{', '.join(entries)}]'"

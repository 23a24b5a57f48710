"""The rules about speed, on a simulated clock: each promise is checked against the run that follows it."""

import dataclasses

import pytest

from mpt.runs import events
from mpt.runs.findings import find_all
from mpt.runs.load import load_run
from mpt.runs.timing import typical_pace
from tests.support.scripted_run import ScriptedRun, plan

BATCH, STEPS = 64, 160


@pytest.fixture
def simulate(tmp_path):
    """A run whose workers take `costs` seconds a sample, or `costs(step)`, and wait for the slowest."""

    def run(costs, policy="balanced", sync=0.0, fetch=0.0, loaders=0, config=None, **progress):
        costs_at = costs if callable(costs) else lambda step: costs
        plans = [plan(rank, loader_workers=loaders) for rank in range(len(costs_at(0)))]
        scripted = ScriptedRun(tmp_path / str(len(list(tmp_path.iterdir()))), config=config)
        scripted.start(STEPS, plans, policy=policy)
        clock, totals = 0.0, [events.WorkerTotals(rank=each.rank) for each in plans]
        for step in range(1, STEPS + 1):
            weights = [1 if policy == "ddp" else 1 / cost for cost in costs_at(step)]
            shares = [round(BATCH * weight / sum(weights)) for weight in weights]
            compute = [share * cost for share, cost in zip(shares, costs_at(step), strict=True)]
            data = max(0.0, fetch / loaders - max(compute)) if loaders else fetch
            clock += data + max(compute) + sync
            for total, share, seconds in zip(totals, shares, compute, strict=True):
                total.samples += share
                total.data_seconds += data
                total.compute_seconds += seconds
                total.wait_seconds += max(compute) - seconds
                total.sync_seconds += sync
            pauses = dict.fromkeys(("startup_seconds", "validation_seconds", "checkpoint_seconds"), 0.0)
            counts = {"step": step, "epoch": step / 50, "samples": step * BATCH, "skipped_steps": 0}
            workers = [dataclasses.replace(total) for total in totals]
            scripted.emit(
                events.Progress(train_seconds=clock, workers=workers, **counts, **pauses, **progress)
            )
        return load_run(scripted.end().folder.path)

    return run


def found(run, code):
    return next((finding for finding in find_all(run) if finding.code == code), None)


def assert_promise_kept(code, before, after):
    gained = typical_pace(before).step_seconds / typical_pace(after).step_seconds
    assert found(before, code).speedup == pytest.approx(gained)
    assert not found(after, code)


@pytest.mark.parametrize("policy", ["ddp", "balanced", "el-che"])
def test_one_stall_in_a_healthy_run_gets_no_finding(simulate, policy):
    assert find_all(simulate(lambda step: [0.04 if step == 30 else 0.004, 0.004], policy)) == []


def test_waiting_on_a_slow_worker(simulate):
    before = simulate([0.004, 0.012], "ddp")
    finding = found(before, "slow-worker")
    assert (finding.rank, finding.fix) == (1, "distributed.policy=balanced")
    assert_promise_kept("slow-worker", before, simulate([0.004, 0.012], "balanced"))


def test_sync_bound(simulate):
    before = simulate([0.003, 0.003], sync=0.06)
    assert found(before, "sync-bound").fix == "distributed.policy=el-che"
    assert_promise_kept("sync-bound", before, simulate([0.003, 0.003], "el-che", sync=0.1 * 32 * 0.003))


def test_an_anchor_held_too_low(simulate):
    config = {"distributed": {"el_che": {"max_anchor": 2}}}
    run = simulate([0.002, 0.002], "el-che", sync=0.06, config=config, anchor=2)
    # A sync of 0.12 s is a tenth of 18.75 steps of 0.064 s.
    assert found(run, "sync-bound").fix == "distributed.el_che.max_anchor=19"


def test_data_bound(simulate):
    before = simulate([0.001], fetch=0.08)
    assert found(before, "data-bound").fix == "data.loader_workers=2"
    assert_promise_kept("data-bound", before, simulate([0.001], fetch=0.08, loaders=2))


def test_a_worker_that_does_not_pay_for_itself(simulate):
    before = simulate([0.003, 0.012], "ddp")
    assert found(before, "unpaid-worker").rank == 1
    assert_promise_kept("unpaid-worker", before, simulate([0.003]))


def test_a_worker_left_idle(simulate):
    assert found(simulate([0.001, 0.06]), "idle-worker").rank == 1
    assert not found(simulate([0.001, 0.006]), "idle-worker")


def test_a_worker_that_slowed_down(simulate):
    finding = found(simulate(lambda step: [0.004, 0.014 if step > 110 else 0.004], "ddp"), "slowed-down")
    assert (finding.rank, finding.severity, finding.fix) == (1, "warning", "distributed.policy=balanced")
    assert finding.step == pytest.approx(110, abs=8)
    assert finding.evidence["slowdown"] == pytest.approx(3.5)

"""Each finding on a real run that provokes it, and on the run that follows its advice.

Those that depend on real time are `long`. test_speed.py checks the same rules on a simulated clock.
"""

import shlex

import pytest
import torch

from mpt.config import parse_config, with_overrides
from mpt.devices.local import device_for
from mpt.runs import events
from mpt.runs.findings import find_all
from mpt.runs.load import load_run
from mpt.runs.timing import recent_pace, typical_pace
from mpt.runs.writer import EventWriter

TOYS, TROUBLES = "tests.support.toys", "tests.support.troubles"


def target(name, **args):
    return {"target": name, "args": args}


def sleeper(*pace, **args):
    return target(f"{TOYS}:Sleeper", pace=list(pace), **args)


@pytest.fixture
def train(pool, tmp_path):
    """Train with overrides as they would be typed, and load the run."""

    def run(model, overrides, **mapping):
        base = {
            "model": model,
            "data": {"train": target(f"{TOYS}:points", size=4000), "loader_workers": 0},
            "train": {"batch_size": 16},
            "precision": {"mode": "fp32"},
            "distributed": {"workers": 1},
        }
        base["data"] |= mapping.pop("data", {})
        config = with_overrides(parse_config(base | mapping, tmp_path), shlex.split(overrides))
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        finished = pool.train(config.model_dump(mode="json"), folder)
        status = "completed" if finished.outcome.reason == "completed" else "diverged"
        EventWriter(folder / "events" / "launcher.jsonl").write(events.Ended(status=status, exit_status=0))
        return load_run(folder)

    return run


def found(run, code):
    matches = [finding for finding in find_all(run) if finding.code == code]
    assert len(matches) <= 1
    return matches[0] if matches else None


def warnings(run):
    return [finding for finding in find_all(run) if finding.severity != "info"]


def follow(train, code, model, overrides, **mapping):
    """The finding, the run that it came from, and the run that took its advice and is rid of it."""
    before = train(model, overrides, **mapping)
    finding = found(before, code)
    assert finding, find_all(before)
    after = train(model, f"{overrides} {finding.fix}", **mapping)
    assert not found(after, code)
    return finding, before, after


def speedup(before, after):
    return typical_pace(before).step_seconds / typical_pace(after).step_seconds


def assert_helps_as_promised(finding, before, after):
    """Wide, since other load on the machine changes between the two runs."""
    assert max(1.1, finding.speedup / 1.6) < speedup(before, after) < finding.speedup * 2


@pytest.mark.long
@pytest.mark.parametrize("policy", ["ddp", "balanced", "el-che"])
def test_a_healthy_run_with_one_stall_gets_no_warning(train, policy):
    run = train(
        sleeper(0.004, 0.004, stall=30),
        f"train.steps=60 train.eval_every=10 distributed.workers=2 distributed.policy={policy}",
        data={"val": target(f"{TOYS}:points", size=100, seed=1)},
    )
    assert run.step == 60
    assert warnings(run) == []


@pytest.mark.long
def test_waiting_on_a_slow_worker(train):
    overrides = "train.steps=45 distributed.workers=2 distributed.policy=ddp"
    finding, before, after = follow(train, "slow-worker", sleeper(0.004, 0.012), overrides)
    assert (finding.rank, finding.fix) == (1, "distributed.policy=balanced")
    assert_helps_as_promised(finding, before, after)


@pytest.mark.long
def test_sync_bound(train):
    overrides = "train.steps=90 distributed.workers=2 distributed.sync_delay=25ms"
    finding, before, after = follow(train, "sync-bound", sleeper(0.003, 0.003), overrides)
    assert "simulated" in finding.message
    assert finding.fix == "distributed.policy=el-che"
    assert_helps_as_promised(finding, before, after)


@pytest.mark.long
def test_an_anchor_held_too_low(train):
    overrides = (
        "train.steps=120 distributed.workers=2 distributed.sync_delay=30ms distributed.policy=el-che "
        "distributed.el_che.max_anchor=2 distributed.el_che.overlap=false "
        "distributed.el_che.drift_guard=false"
    )
    finding, before, after = follow(train, "sync-bound", sleeper(0.002, 0.002), overrides)
    assert finding.fix.startswith("distributed.el_che.max_anchor=")
    assert_helps_as_promised(finding, before, after)


@pytest.mark.long
def test_data_bound(train):
    overrides = "train.steps=30 train.batch_size=4"
    data = {"train": target(f"{TROUBLES}:SlowDisk", seconds=0.02)}
    finding, before, after = follow(train, "data-bound", sleeper(0.015), overrides, data=data)
    assert finding.fix.startswith("data.loader_workers=")
    assert_helps_as_promised(finding, before, after)


@pytest.mark.long
def test_a_worker_that_does_not_pay_for_itself(train):
    overrides = (
        "train.steps=30 distributed.policy=ddp distributed.workers='[cpu, {device: cpu, slowdown: 4}]'"
    )
    finding, before, after = follow(train, "unpaid-worker", sleeper(0.003, 0.003), overrides)
    assert "rank 1 (cpu, simulated slowdown 4×) does not pay" in finding.message
    assert len(after.started.workers) == 1
    assert_helps_as_promised(finding, before, after)


@pytest.mark.long
def test_a_worker_left_idle(train):
    finding, _, after = follow(
        train, "idle-worker", sleeper(0.001, 0.1), "train.steps=80 distributed.workers=2"
    )
    assert finding.rank == 1
    assert len(after.started.workers) == 1


@pytest.mark.long
def test_a_worker_that_slowed_down(train):
    model = sleeper(0.004, 0.004, later=[0.004, 0.014], after=60)
    overrides = "train.steps=90 distributed.workers=2 distributed.policy=ddp"
    run = train(model, overrides)
    finding = found(run, "slowed-down")
    assert (finding.rank, finding.severity) == (1, "warning")
    assert finding.step == pytest.approx(55, abs=12)
    assert finding.evidence["slowdown"] == pytest.approx(3.5, rel=0.4)
    after = train(model, f"{overrides} {finding.fix}")
    assert recent_pace(run, 1.5).step_seconds > 1.25 * recent_pace(after, 1.5).step_seconds


def test_memory_that_keeps_growing(train):
    leaking = train(target(f"{TROUBLES}:Hoarder", size=2 << 20, most=1000), "train.steps=130")
    assert found(leaking, "memory-growth").evidence["bytes_per_step"] == pytest.approx(2 << 20, rel=0.3)
    caching = train(target(f"{TROUBLES}:Hoarder", size=4 << 20, most=40), "train.steps=130")
    assert not found(caching, "memory-growth")


def test_a_slow_precision(train):
    if device_for(torch.device("cpu")).describe().native_fp16:
        pytest.skip("this CPU has fp16 hardware")
    _, before, after = follow(
        train, "slow-precision", target(f"{TOYS}:mlp"), "train.steps=5 precision.mode=fp16"
    )
    assert before.started.workers[0].emulated
    assert after.started.workers[0].precision == "fp32"


def test_frequent_overflows(train):
    overrides = "train.steps=120 precision.mode=fp16 precision.scaler.growth_interval=2"
    finding, before, after = follow(train, "frequent-overflows", target(f"{TOYS}:mlp"), overrides)
    assert finding.fix == "precision.scaler.growth_interval=2000"
    assert finding.evidence["share"] == pytest.approx(before.progress.skipped_steps / 120, abs=0.02)
    assert after.progress.skipped_steps <= 2


def test_a_scale_at_its_floor(train):
    overrides = "train.steps=100 precision.mode=fp16 precision.scaler.min_scale=16384"
    step = f"{TROUBLES}:uneven_step"
    _, before, after = follow(train, "scale-at-floor", target(f"{TOYS}:mlp"), overrides, step=step)
    assert after.progress.skipped_steps < 0.7 * before.progress.skipped_steps


def test_skips_while_the_scale_settles_are_no_alarm(train):
    run = train(
        target(f"{TOYS}:mlp"), "train.steps=60 precision.mode=fp16 precision.scaler.initial_scale=2**24"
    )
    assert run.progress.skipped_steps >= 4
    assert {finding.code for finding in warnings(run)} <= {"slow-precision"}


def test_underflow(train):
    overrides = (
        "train.steps=10 precision.mode=fp16 precision.scaler.strategy=fixed precision.scaler.initial_scale=1"
    )
    step = target(f"{TOYS}:scaled_step", factor=1e-6)
    _, before, after = follow(train, "underflow", target(f"{TOYS}:mlp"), overrides, step=step)
    assert max(module.flushed for module in before.ranges[0].modules) > 0.5
    assert max(module.flushed for module in after.ranges[0].modules) < 0.05


def test_a_loss_spike(train):
    overrides = "train.steps=200 data.shuffle=false loss=mse optimizer.name=sgd optimizer.lr=0.05"
    model, data = target(f"{TROUBLES}:linear"), {"train": target(f"{TROUBLES}:line", outliers=[2400, 2401])}
    before = train(model, overrides, data=data)
    finding = found(before, "loss-spike")
    assert (finding.step, finding.severity) == (2400 // 16 + 1, "warning")
    assert finding.fix.startswith("train.max_grad_norm=")

    # The bad batch still has its loss, but no longer throws the weights off.
    after = train(model, f"{overrides} {finding.fix}", data=data)
    assert found(after, "loss-spike").evidence["steps_lost"] <= 1 < finding.evidence["steps_lost"] / 10
    assert not found(train(model, overrides, data={"train": f"{TROUBLES}:line"}), "loss-spike")


def test_validation_getting_worse(train):
    data = {
        "train": target(f"{TROUBLES}:noisy_labels", size=64, seed=0),
        "val": target(f"{TROUBLES}:noisy_labels", size=256, seed=1),
    }
    overrides = "train.steps=200 train.eval_every=20 optimizer.lr=0.005"
    finding, before, after = follow(train, "validation-worse", target(f"{TOYS}:mlp"), overrides, data=data)
    assert "overfits" in finding.message
    assert after.final_metrics["val_loss"] == pytest.approx(finding.evidence["best"], rel=1e-4)
    assert after.final_metrics["val_loss"] < 0.9 * before.final_metrics["val_loss"]

"""Shares and windows follow the workers' speeds. The models sleep, on a simulated clock."""

import pytest

from tests.support.oracle import job, recorded, recording, toy
from tests.support.simulated_time import train

POLICIES = {
    "balanced": {"policy": "balanced"},
    "shares": {"policy": "el-che", "el_che": {"local_batch": "share", "anchor": 2, "max_anchor": 2}},
    "whole": {"policy": "el-che", "el_che": {"local_batch": "whole", "anchor": 1, "max_anchor": 1}},
}


def sleeping(folder, distributed, steps, **sleeper):
    return job(
        recording(folder, 4000),
        model=toy("Sleeper", **sleeper),
        train={"steps": steps, "batch_size": 40, "eval_every": None},
        distributed=distributed,
    )


def late_share(run):
    """Rank 0's share of the samples over about the last third of the run."""
    progress = run.events("progress")
    earlier = next(event for event in reversed(progress) if event["step"] <= 0.7 * progress[-1]["step"])
    done = [
        now["samples"] - then["samples"]
        for now, then in zip(progress[-1]["workers"], earlier["workers"], strict=True)
    ]
    return done[0] / sum(done)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_split_follows_a_swap_of_speeds(pool, tmp_path, policy):
    config = sleeping(tmp_path, POLICIES[policy], 70, pace=[0.0006, 0.0018], later=[0.0018, 0.0006], after=14)
    assert late_share(train(pool, config, tmp_path / "run")) == pytest.approx(0.25, abs=0.05)


def test_one_stall_does_not_throw_the_split(pool, tmp_path):
    train(pool, sleeping(tmp_path, POLICIES["balanced"], 30, pace=[0.001, 0.003], stall=25), tmp_path / "run")
    assert min(len(indices) for indices, *_ in recorded(tmp_path)[0][8:]) >= 24


def test_a_very_slow_worker_is_left_idle(pool, tmp_path):
    run = train(pool, sleeping(tmp_path, POLICIES["balanced"], 40, pace=[0.0003, 0.03]), tmp_path / "run")
    assert late_share(run) > 0.97


def test_slowdown_shifts_the_work_and_the_gain_is_said(pool, tmp_path):
    workers = [{"device": "cpu"}, {"device": "cpu", "slowdown": 3}]
    config = sleeping(tmp_path, {"policy": "balanced", "workers": workers}, 25, pace=[0.003, 0.003])
    run = train(pool, config, tmp_path / "run")
    (gain,) = run.events("gain")
    assert late_share(run) == pytest.approx(0.75, abs=0.03)
    assert 1 < gain["ratio"] < 1.5
    assert gain["message"] == f"2 workers: about {gain['ratio']:.2f}× rank 0 alone"


@pytest.mark.parametrize(
    ("distributed", "pace", "fix"),
    [
        ({"policy": "ddp"}, [0.0008, 0.004], "distributed.policy=balanced"),
        ({"policy": "balanced", "sync_delay": "60ms"}, [0.0008, 0.0008], "distributed.policy=el-che"),
    ],
)
def test_a_run_slower_than_one_worker_names_a_better_setting(pool, tmp_path, distributed, pace, fix):
    (gain,) = train(pool, sleeping(tmp_path, distributed, 18, pace=pace), tmp_path / "run").events("gain")
    assert gain["ratio"] < 1
    assert gain["fix"] == fix


@pytest.mark.parametrize(("overlap", "anchors"), [(False, range(6, 16)), ("auto", range(1, 4))])
def test_the_window_is_the_shortest_that_pays_for_its_sync(pool, tmp_path, overlap, anchors):
    distributed = {
        "policy": "el-che",
        "sync_delay": "40ms",
        "el_che": {"overlap": overlap, "overhead_target": 0.2},
    }
    run = train(pool, sleeping(tmp_path, distributed, 60, pace=[0.0012, 0.0012]), tmp_path / "run")
    assert run.progress["anchor"] in anchors
    assert bool(run.notes("overlap")) == bool(overlap)
    assert run.progress["drift"] > 0

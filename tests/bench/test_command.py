import json
import runpy

import pytest
import torch

from mpt.bench.pool import TrialFailed, WorkerPool
from mpt.bench.trial import NO_VALIDATION, Trial
from mpt.bench.workload import Slowdown
from mpt.config import load_config
from mpt.launch.placement import place_workers
from tests.support.cli import run_mpt

CODE = """
import os
import torch

def net(fail=False):
    if fail:
        os._exit(7)
    with open("allocator.txt", "w") as file:
        file.write(os.environ.get("MALLOC_TOP_PAD_", "stock"))
    return torch.nn.Linear(4, 2)

def loud():
    model = net()
    torch.nn.init.constant_(model.weight, 1e6)
    return model

def points():
    inputs = torch.randn(512, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
"""
CONFIG = """
model: toy.py:net
data: {train: toy.py:points, val: toy.py:points, shuffle: false}
optimizer: {name: sgd, lr: 0.5}
train: {steps: 200, batch_size: 16, eval_batch_size: 512, max_grad_norm: 0.3}
distributed: {workers: [cpu, {device: cpu, slowdown: 2}]}
"""
QUICK = ["--rounds=1", "--seconds=0.02"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(CODE)
    (tmp_path / "toy.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MALLOC_TOP_PAD_", raising=False)
    return tmp_path


def test_a_config_is_measured_raced_and_given_overrides_that_load(project):
    done = run_mpt("bench", "toy.yaml", "--target-loss=0.3", "--json", *QUICK, cwd=project, timeout=300)
    report = json.loads(done.stdout)
    results = {result["name"]: result for result in report["results"]}
    assert {"rank 0 in fp32", "rank 0 in bf16", "rank 0 in fp16", "rank 1 alone", "ddp"} < set(results)
    assert all(result["samples_per_second"] > 0 < result["memory_bytes"] for result in results.values())
    assert results["rank 0 in fp16"]["precision"] == "fp16"
    assert results["el-che"]["changes_maths"] and not results["rank 0 in fp32"]["changes_maths"]
    alone = results["rank 0 alone"]["samples_per_second"] + results["rank 1 alone"]["samples_per_second"]
    assert results["ddp"]["share_of_summed_speed"] == pytest.approx(
        results["ddp"]["samples_per_second"] / alone
    )
    finishers = [result for result in results.values() if result["seconds_to_target"]]
    assert (
        report["recommended"] == min(finishers, key=lambda result: result["seconds_to_target"])["overrides"]
    )
    (worker,) = place_workers(load_config("toy.yaml", results["rank 1 alone"]["overrides"]))
    assert worker.slowdown == 2
    assert not (project / "runs").exists()


def test_a_precision_that_overflows_at_every_step_fails_before_it_would_diverge(project):
    overrides = ["model=toy.py:loud", "distributed.workers=1", "precision.max_skipped_steps=1000000"]
    report = json.loads(run_mpt("bench", "toy.yaml", *overrides, "--json", *QUICK, cwd=project).stdout)
    failures = {result["name"]: result["failure"] for result in report["results"] if result["failure"]}
    assert failures == {"rank 0 in fp16": "no step had a finite loss"}
    assert any("No policy was tried" in note for note in report["notes"])


def plain_losses(steps):
    toy = runpy.run_path("toy.py")
    inputs, targets = toy["points"]().tensors
    torch.manual_seed(0)
    model, losses = torch.nn.Linear(4, 2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        rows = slice(16 * step, 16 * step + 16)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs[rows]), targets[rows])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "runners", [("DDP", "hand-tuned"), pytest.param(("Accelerate", "Lightning"), marks=pytest.mark.long)]
)
def test_baselines_follow_a_plain_loop_with_the_stock_allocator(project, runners):
    config = load_config("toy.yaml", [*NO_VALIDATION, "train.steps=12"])
    with WorkerPool.open(config) as pool:
        for runner in runners:
            measurement = pool.run(Trial.of(config, runner=runner))
            tolerance = 1e-5 if measurement.precision == "fp32" else 0.03
            assert measurement.losses == pytest.approx(plain_losses(12), abs=tolerance)
        assert (project / "allocator.txt").read_text() == "stock"
        with pytest.raises(TrialFailed, match="exited"):
            pool.run(Trial.of(config, ["model.args.fail=true"], runner="DDP"))


def test_a_slowed_baseline_sleeps_for_its_compute_and_not_for_its_waiting(monkeypatch):
    class Clock:
        now = slept = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now, self.slept = self.now + seconds, self.slept + seconds

        def spend(self, seconds):
            self.now += seconds

    clock, model = Clock(), torch.nn.Linear(1, 1)
    monkeypatch.setattr("mpt.bench.workload.time", clock)
    optimizer = torch.optim.SGD(model.parameters())
    Slowdown(2.5).attach(model, optimizer)
    for _ in range(2):
        loss = model(torch.ones(1))
        clock.spend(4)
        loss.backward()
        clock.spend(100)
        optimizer.step(lambda: clock.spend(1))
    assert clock.slept == 1.5 * (4 + 1 + 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target-loss=1"], "mpt bench CONFIG"),
        (["--model=vit"], "mlp, cnn, gpt"),
        (["toy.yaml", "--case=one"], "leave out the config"),
        (["toy.yaml", "--target-loss=1", "data.val=null"], "data.val"),
        (["toy.yaml", "--peers", "train.batch_size=7"], "share equally"),
    ],
)
def test_bad_usage_is_refused_before_any_launch(project, arguments, message):
    assert message in run_mpt("bench", *arguments, cwd=project, status=2).stderr


@pytest.mark.long
def test_the_suite_compares_every_case_with_its_peers(tmp_path):
    done = run_mpt("bench", "--peers", "--json", "train.batch_size=8", *QUICK, cwd=tmp_path, timeout=900)
    report = json.loads(done.stdout)
    assert len(report["results"]) == 3 * 11
    assert sum(ratio["name"].startswith("geometric mean") for ratio in report["ratios"]) == 6
    assert report["problems"] == []

"""The rules on scripted runs: silent under noise of any kind, and ranked by cost."""

import numpy as np
import pytest

from mpt.runs import events
from mpt.runs.findings import find_all
from mpt.runs.folder import RunFolder
from mpt.runs.load import load_run
from mpt.runs.run import Run
from tests.support.scripted_run import SCALER, ScriptedRun, plan


def noisy_run(path, rng, policy, ratio=1.0, data=0.02):
    """Two workers on a machine whose other tenants come and go, at up to three times the step time."""
    run = Run(RunFolder(path), ended=events.Ended(status="completed", exit_status=0))
    sizes = dict.fromkeys(["steps_per_epoch", "train_samples", "val_samples"]) | {"batch_size": 64}
    model = {"parameters": 1, "trainable_parameters": 1, "policy": policy, "link": "gloo"}
    run.apply(events.Started(step=0, total_steps=600, workers=[plan(0), plan(1)], **sizes, **model))
    totals, seconds, load = np.zeros((2, 3)), 0.0, 1.0
    for step in range(3, 601, 3):
        load = rng.uniform(1, 3) if rng.random() < 0.03 else load
        compute = 0.1 * load * rng.lognormal(0, 0.2, 2) * [1, ratio] + (rng.random(2) < 0.01) * 2
        totals += np.column_stack([compute, compute.max() - compute, [data, data]])
        seconds += compute.max() + data
        memory = int(3e8 + 1e8 * min(1, step / 60) + rng.normal(0, 2e7))
        workers = [
            events.WorkerTotals(
                rank=rank,
                samples=32 * step,
                compute_seconds=c,
                wait_seconds=w,
                data_seconds=d,
                memory_bytes=memory,
            )
            for rank, (c, w, d) in enumerate(totals.tolist())
        ]
        outside = dict.fromkeys(["startup_seconds", "validation_seconds", "checkpoint_seconds", "epoch"], 0)
        run.apply(
            events.Progress(
                step=step,
                samples=64 * step,
                skipped_steps=0,
                train_seconds=seconds,
                workers=workers,
                **outside,
            )
        )
    return run


def warnings(run):
    return [finding for finding in find_all(run) if finding.severity != "info"]


@pytest.mark.parametrize("policy", ["ddp", "balanced"])
def test_a_noisy_machine_raises_no_warning(tmp_path, policy):
    for seed in range(25):
        assert warnings(noisy_run(tmp_path, np.random.default_rng(seed), policy)) == [], seed


# The MiB that a LoRA run in bf16 held after each of its first steps.
WARMING_UP = [719, 897, 909, 913, 918, 934, 940, 949, 949, 971, 975, 978, 978, 1009, 1019, 1023]


@pytest.mark.parametrize(
    ("mebibytes", "leaks"), [(WARMING_UP, False), (range(900, 2500, 100), True), (range(900, 1800, 9), True)]
)
def test_a_heap_that_settles_in_the_first_steps_is_no_leak(tmp_path, mebibytes, leaks):
    script = ScriptedRun(tmp_path).start(len(mebibytes), workers=1)
    for step, size in enumerate(mebibytes, 1):
        script.train(step, own={"memory_bytes": size << 20})
    script.end()
    assert ("memory-growth" in {finding.code for finding in warnings(load_run(tmp_path))}) == leaks


def test_real_troubles_show_through_the_noise_with_the_costliest_first(tmp_path):
    run = noisy_run(tmp_path, np.random.default_rng(0), "ddp", ratio=6, data=0.5)
    findings = warnings(run)
    assert {"slow-worker", "data-bound"} <= {finding.code for finding in findings}
    assert [f.cost_seconds for f in findings] == sorted((f.cost_seconds for f in findings), reverse=True)


@pytest.mark.parametrize(
    "curve",
    [
        lambda rng, step: 2.3 * np.exp(-step / 50) + rng.gamma(4, 0.06),  # a classifier's batches
        lambda rng, step: (
            2.3 * np.exp(-step / 50) + rng.exponential(0.02) * (rng.random() < 0.3)
        ),  # nearly solved
        lambda rng, step: 2 + 3 / np.sqrt(step) + rng.normal(0, 0.1) - 0.3 * (step // 700),  # epochs of text
        lambda rng, step: rng.lognormal(0, 0.5),  # a regression with heavy tails
        lambda rng, step: -step / 100 + rng.normal(0, 1),  # a log-likelihood that passes zero
    ],
)
def test_ordinary_losses_have_no_spike(tmp_path, curve):
    rng = np.random.default_rng(0)
    ScriptedRun(tmp_path).start(3000).train(3000, lambda step: float(curve(rng, step)), flush=100).end()
    assert warnings(load_run(tmp_path)) == []


def test_validation_that_wobbles_is_not_getting_worse(scripted):
    scripted.start(80)
    for step, loss in zip(range(10, 81, 10), [0.9, 0.5, 0.3, 0.36, 0.29, 0.30, 0.295, 0.34], strict=True):
        scripted.train(step).validate(loss)
    scripted.end()
    assert warnings(load_run(scripted.folder.path)) == []


def test_the_fix_for_overflows_reaches_a_worker_that_sets_its_own_precision(tmp_path):
    workers = [{"device": "cpu", "precision": "fp32"}, {"device": "cpu", "precision": "fp16"}]
    scripted = ScriptedRun(tmp_path, config={"distributed": {"workers": workers}}).start()
    scripted.train(100, scale=lambda step: 1.0, skipped=range(50, 100, 5), scaler=SCALER)
    scripted.emit(events.Note(severity="warning", code="epoch-overflows", message="Epoch 2", step=100)).end()
    [finding] = find_all(load_run(tmp_path))
    assert (finding.code, finding.fix) == ("scale-at-floor", "distributed.workers.1.precision=bf16")


def test_overflows_on_the_way_down_are_told_where_the_scale_settled(scripted):
    scaler = SCALER | {"loss_scale": 512.0}
    scripted.start().train(100, scale=lambda step: 512.0, skipped=[2, 4, 6], scaler=scaler)
    scripted.emit(events.Note(severity="warning", code="epoch-overflows", message="Epoch 1", step=40)).end()
    [finding] = find_all(load_run(scripted.folder.path))
    assert finding.fix == "precision.scaler.initial_scale=512"


def test_a_stream_is_not_told_to_add_loaders(scripted):
    scripted.start(workers=[plan(0, loader_workers=1)], train_samples=None)
    scripted.train(100, parts={"data": 0.6, "compute": 0.4}).end()
    [finding] = find_all(load_run(scripted.folder.path))
    assert (finding.code, finding.fix) == ("data-bound", None)


def test_an_unpaid_worker_on_another_host_names_the_host_to_keep(scripted):
    scripted.start(workers=[plan(0, host="near"), plan(1, host="far")])
    scripted.train(100, parts={"sync": 0.8, "compute": 0.2}).end()
    finding = next(each for each in find_all(load_run(scripted.folder.path)) if each.code == "unpaid-worker")
    assert finding.fix is None and "Train on near only" in finding.message


def test_a_spike_at_the_very_end_is_not_called_harmless(scripted):
    scripted.start().train(100, lambda step: 50.0 if step == 100 else 1.0).end()
    [finding] = find_all(load_run(scripted.folder.path))
    assert "not come back" in finding.message and "no harm" not in finding.message


@pytest.mark.parametrize(("spare", "said"), [(1, True), (16, False), (None, False)])
def test_advice_on_loaders_says_when_there_are_too_few_cores_for_them(scripted, spare, said):
    scripted.start(workers=[plan(0, spare_cores=spare)])
    scripted.train(100, parts={"data": 0.8, "compute": 0.2}).end()
    finding = next(each for each in find_all(load_run(scripted.folder.path)) if each.code == "data-bound")
    assert ("1 core to spare" in finding.message) == said

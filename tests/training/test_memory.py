"""The memory plan in a run. The pretend GPU's overhead is known, so its caps can be a few megabytes."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from mpt import OutOfMemory
from mpt.errors import InputError
from mpt.memory.devices import CUDA_WORKSPACE_BYTES
from mpt.memory.planner.budget import HEADROOM
from mpt.runs.load import load_run
from mpt.runs.reports.json_report import build_report
from mpt.worker.job import WorkerSpec
from mpt.worker.retry import RetryNeeded, after_retries
from tests.support import memory_toys, toys
from tests.support.cli import read_report, run_mpt
from tests.support.memory_toys import memory_toy
from tests.support.oracle import assert_weights, job, plain_loop, seeded, sgd
from tests.support.pool import Finished, train_on_rank
from tests.support.pretend_cuda import train_and_log

P = sum(parameter.numel() for parameter in memory_toys.deep().parameters())  # with momentum, 12 bytes each


def room_for(bytes_each):
    return round((CUDA_WORKSPACE_BYTES + bytes_each * P) / (1 - HEADROOM))


def on_cards(pool, folder, *rooms, auto=False, retries=(), **sections):
    listed = [{"device": f"cuda:{index}", "memory": room_for(room)} for index, room in enumerate(rooms)]
    distributed = {"workers": "auto" if auto else listed, "backend": "gloo", "offload": "none"}
    given = pool.job(job({"model": memory_toy("deep"), "distributed": distributed}, **sections), folder)
    specs = [
        WorkerSpec(device=w["device"], threads=1, precision="fp32", memory_bytes=w["memory"]) for w in listed
    ]
    given = given.model_copy(update={"workers": after_retries(specs, retries), "retries": list(retries)})
    return Finished(folder, pool.call(len(given.workers), train_and_log, given, {}, {})[0][0])


def a_plain_loops(batches=None):
    model = seeded(memory_toys.deep)
    plain_loop(model, toys.points(), batches)
    return model


def test_two_workers_train_what_neither_can_hold_and_the_report_says_how(pool, tmp_path):
    with pytest.raises(InputError, match=r"(?s)does not fit in memory.*offload=auto"):
        on_cards(pool, tmp_path / "alone", 11.9)
    # With `auto`, the measured speeds would choose between this and stages.
    run = on_cards(pool, tmp_path / "both", 11.9, 10.6, distributed={"sharding": "optimizer"})
    assert_weights(run.weights(), a_plain_loops())
    report = build_report(load_run(run.folder))
    large, small = report["workers"]
    assert (report["sharding"], report["offload"]) == ("optimizer", "none")
    assert (large["memory_bytes"], small["memory_bytes"]) == (room_for(11.9), room_for(10.6))
    assert large["state_share"] > small["state_share"] > 0
    assert "divided by memory" in run.notes("memory-plan")[0]["message"]


def test_a_worker_with_less_room_takes_smaller_passes_unless_told_otherwise(pool, tmp_path):
    sections = {"train": {"batch_size": 50}, "distributed": {"sharding": "none"}}
    run = on_cards(pool, tmp_path / "run", 100, 12.45, **sections)
    assert not run.notes("memory-estimate")
    roomy, tight = run.events("started")[0]["workers"]
    assert roomy["micro_batch_size"] is None and tight["micro_batch_size"] < 25
    assert_weights(run.weights(), a_plain_loops([list(range(50))] * 2))


def test_a_card_that_is_too_small_is_left_out_of_auto_and_refused_in_a_list(pool, tmp_path):
    with pytest.raises(InputError, match=r"distributed\.workers without cuda:0"):
        on_cards(pool, tmp_path / "listed", 0.5, 100)
    with pytest.raises(RetryNeeded, match="cuda:0 is left out: its part would take") as asked:
        on_cards(pool, tmp_path / "auto", 0.5, 100, auto=True)
    run = on_cards(pool, tmp_path / "auto", 0.5, 100, auto=True, retries=[asked.value.retry])
    assert [worker["device"] for worker in run.events("started")[0]["workers"]] == ["cuda:1"]
    assert_weights(run.weights(), a_plain_loops())


def test_a_worker_that_never_fits_steps_down_until_nothing_is_left(pool, tmp_path):
    retries, config = [], job(model=memory_toy("Bottomless"), distributed={"workers": 1})
    with pytest.raises(OutOfMemory, match=r"(?s)Rank 0 ran out of memory.*No arrangement asks less"):
        for _ in range(8):
            given = pool.job(config, tmp_path / "run", retries=retries)
            given.workers = after_retries(given.workers, retries)
            with pytest.raises(RetryNeeded) as asked:
                pool.call(1, train_on_rank, given)
            retries.append(asked.value.retry)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a CPU worker's cap")
def test_a_wrong_plan_costs_a_restart_and_the_cap_holds(tmp_path):
    config = job(
        model=memory_toy("Pooling"),
        data={"train": memory_toy("one_long_sequence")},
        train={"epochs": 1, "batch_size": 1},
        distributed={"workers": [{"device": "cpu", "memory": "64GiB"}]},
        checkpoint={"every": 2},
    )
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(Path(__file__).parents[2])}}
    planned = json.loads(run_mpt("plan", "train.yaml", "--json", **options).stdout)
    cap = planned["workers"][0]["peak_bytes"] + 400 * 2**20
    run_mpt("train", "train.yaml", f"distributed.workers.0.memory={cap}", "--run-dir", "run", **options)

    report = read_report(tmp_path / "run")
    [worker] = report["workers"]
    assert (report["status"], report["launches"], worker["gradient_checkpointing"]) == ("completed", 2, True)
    assert worker["peak_bytes"] <= worker["memory_bytes"] == cap
    assert "memory-step-down" in [finding["code"] for finding in report["findings"]]
    model = seeded(memory_toys.Pooling)
    optimizer = sgd(model.parameters())
    for inputs, target in memory_toys.one_long_sequence():
        optimizer.zero_grad()
        (-model(inputs[None]).log_softmax(1)[0, target]).backward()
        optimizer.step()
    assert_weights(load_file(tmp_path / "run/model.safetensors"), model)

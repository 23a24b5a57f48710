"""Stopping and resuming, on the same workers and on others."""

import shutil

import pytest
import torch

from mpt.checkpoint.store import read_state
from mpt.checkpoint.tensors import write_tensors
from mpt.checkpoint.weights import load_weights
from mpt.config.train import TrainConfig
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.group import Group
from mpt.errors import InputError
from tests.support import toys
from tests.support.oracle import assert_weights, job, plain_loop, recorded, recording, seeded, toy


@pytest.mark.parametrize("stop_after", [5, 7], ids=["at-an-epochs-end", "in-mid-epoch"])
@pytest.mark.parametrize("optimizer", [{"name": "adamw"}, toy("rmsprop")])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_resumed_run_is_the_uninterrupted_one(pool, tmp_path, workers, optimizer, stop_after):
    config = job(
        model={**toy("mlp", dropout=0.3, norm=True, width=300), "freeze": ["4.bias"]},
        data={"shuffle": True, "val": toy("points", seed=1)},
        optimizer=optimizer,
        schedule={"name": "cosine", "warmup": 2},
        ema={"decay": 0.9},
        precision={"mode": "fp16", "scaler": {"growth_interval": 2}},
        distributed={"workers": workers},
    )
    whole = pool.train(config, tmp_path / "whole")
    stopped = pool.train(config, tmp_path / "run", stop_after=stop_after)
    assert (stopped.outcome.reason, stopped.progress["step"]) == ("signal", stop_after)
    resumed = pool.train(config, tmp_path / "run", resume=True)
    assert_weights(resumed.weights(), whole.weights(), 0)
    for name in "step", "loss", "lr", "scale":
        assert resumed.series(name) == whole.series(name)
    assert [e["metrics"] for e in resumed.events("validated")] == [
        e["metrics"] for e in whole.events("validated")
    ]
    for name in "samples", "skipped_steps", "scaler":
        assert resumed.progress[name] == whole.progress[name]


def test_other_workers_and_policies_reach_the_plain_loops_weights(pool, tmp_path):
    for number, distributed in enumerate(
        [{"workers": 3}, {"workers": 1}, {"workers": 2, "policy": "balanced"}]
    ):
        config = job(model=toy("Branching"), distributed=distributed)
        run = pool.train(config, tmp_path / "run", resume=number > 0, stop_after=3 if number < 2 else None)
    model = seeded(toys.Branching)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)
    assert sum(worker["samples"] for worker in run.progress["workers"]) == 100


def test_no_sample_is_repeated_or_skipped_across_policies(pool, tmp_path):
    def el_che(workers, **keys):
        return {"workers": workers, "policy": "el-che", "el_che": {"anchor": 2, "max_anchor": 2, **keys}}

    legs = [
        el_che(2, overlap=True),
        el_che(3, local_batch="whole"),
        {"workers": 2},
        el_che(2, average="gradients"),
    ]
    size = 4000  # windows follow the measured speeds, and must not reach the epoch's end before the last leg
    for number, distributed in enumerate(legs):
        config = job(recording(tmp_path, size), train={"epochs": 1, "batch_size": 8}, distributed=distributed)
        run = pool.train(config, tmp_path / "run", resume=number > 0, stop_after=2 if number < 3 else None)
        assert run.outcome.reason == ("signal" if number < 3 else "completed")
    assert sorted(index for own in recorded(tmp_path) for indices, *_ in own for index in indices) == [
        *range(size)
    ]


def test_moments_are_blended_by_work(tmp_path):
    for file, value in ("a", 1.0), ("b", 5.0):
        write_tensors(
            tmp_path / f"{file}.safetensors", dict.fromkeys(("w.exp_avg", "w.step"), torch.tensor(value))
        )
    blended = CheckpointReader(Group(), tmp_path, {}).tensors("b", {"a": 10, "b": 30})
    assert {name: tensor.item() for name, tensor in blended} == {"w.exp_avg": 4, "w.step": 5}


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_stream_goes_on_where_it_stopped(pool, tmp_path, loaders):
    config = job(
        recording(tmp_path), data={"train": toy("Stream"), "loader_workers": loaders}, train={"steps": 8}
    )
    pool.train(config, tmp_path / "run", stop_after=3)
    pool.train(config, tmp_path / "run", resume=True)
    assert sorted(index for own in recorded(tmp_path) for indices, *_ in own for index in indices) == [
        *range(96)
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": toy("mlp", width=41)}, r"model.0.weight: \[40, 8\] in the checkpoint, \[41, 8\] now"),
        ({"data": {"train": toy("points", size=51)}}, "train samples: 50 in the checkpoint, 51 now"),
        ({"train": {"batch_size": 10}}, "train.batch_size: 12"),
        ({"optimizer": {"name": "adam"}}, "optimizer.name: sgd"),
        ({"train": {"steps": 2}}, "at step 3, past the 2 steps"),
    ],
)
def test_a_changed_job_is_refused_by_name(pool, tmp_path, change, named):
    stopped = pool.train(job(), tmp_path / "run", stop_after=3)
    with pytest.raises(InputError, match=named):
        pool.train(job(change), tmp_path / "run", resume=True)
    assert len(stopped.events("started")) == 1


@pytest.mark.parametrize(("schedule", "warned"), [("cosine", True), ("constant", False)])
def test_more_epochs_warn_if_the_rate_jumps(pool, tmp_path, schedule, warned):
    pool.train(job(schedule={"name": schedule}), tmp_path / "run")
    run = pool.train(job(schedule={"name": schedule}, train={"epochs": 4}), tmp_path / "run", resume=True)
    assert run.series("step") == list(range(1, 21))
    assert bool(run.notes("lr-jump")) == warned


def test_checkpoints_come_by_steps_and_the_best_is_kept(pool, tmp_path):
    config = job(
        data={"val": toy("points", seed=1)},
        train={"eval_every": 1},
        checkpoint={"every": 4, "keep": 1, "best": {"metric": "val_loss", "mode": "max"}},
    )
    run = pool.train(config, tmp_path / "run")
    worst = max(run.events("validated"), key=lambda event: event["metrics"]["val_loss"])["step"]
    assert {4, 8, 10} <= {event["step"] for event in run.events("saved")}
    assert sorted(read_state(path)["step"] for path in (run.folder / "checkpoints").iterdir()) == [
        worst,
        10,
    ]


FROZEN = {"model": {**toy("mlp"), "freeze": ["0.*"]}}


def test_an_earlier_attempts_frozen_weights_never_replace_trained_ones(pool, tmp_path):
    pool.train(job(FROZEN), tmp_path / "run", stop_after=1)
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points())
    assert_weights(pool.train(job(), tmp_path / "run", resume=True).weights(), model)


def test_altered_frozen_weights_are_refused(pool, tmp_path):
    run = pool.train(job(FROZEN), tmp_path / "run", stop_after=1).folder
    assert set(load_weights(run, "latest")) == set(toys.mlp().state_dict())
    content = bytearray((run / "frozen.safetensors").read_bytes())
    content[-1] ^= 1
    (run / "frozen.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="does not match its checksum"):
        pool.train(job(FROZEN), run, resume=True)
    with pytest.raises(InputError, match="does not match its checksum"):
        load_weights(run, "latest")


@pytest.mark.parametrize(("name", "at"), [("model", -1), ("ema", -1), ("model", 0), ("model", 200)])
def test_damaged_final_weights_are_refused(pool, tmp_path, name, at):
    run = pool.train(job(ema={"decay": 0.9}), tmp_path / "run").folder
    file = run / f"{name}.safetensors"
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=rf"{file.name} is damaged.*--checkpoint latest"):
        load_weights(run, ema=name == "ema")
    with pytest.raises(InputError, match=r"is damaged|is not a whole"):
        load_weights(file)
    assert load_weights(run, "latest") and load_weights(run, ema=name != "ema")


def test_an_earlier_end_is_kept_but_is_no_longer_final(pool, tmp_path):
    earlier = pool.train(job(), tmp_path / "run").weights()
    run = pool.train(job(train={"epochs": 4}), tmp_path / "run", resume=True, stop_after=2).folder
    assert_weights(load_weights(run / "model-step-10.safetensors"), earlier, 0)
    with pytest.raises(InputError, match="not a finished run"):
        load_weights(run)


def test_an_own_optimizer_takes_its_new_settings(pool, tmp_path):
    pool.train(job(optimizer=toy("own_sgd", weight_decay=0)), tmp_path / "run", stop_after=3)
    run = pool.train(job(optimizer=toy("own_sgd", weight_decay=0.5)), tmp_path / "run", resume=True)
    model = seeded(toys.mlp)
    plain_loop(
        model, toys.points(), before_step=lambda n, o: o.param_groups[0].update(weight_decay=0.5 * (n >= 3))
    )
    assert_weights(run.weights(), model)


def test_a_new_initial_scale_takes_effect(pool, tmp_path):
    def fp16(scale):
        return job(precision={"mode": "fp16", "scaler": {"initial_scale": scale}})

    pool.train(fp16(1), tmp_path / "run", stop_after=3)
    assert pool.train(fp16(256), tmp_path / "run", resume=True).series("scale") == [1] * 3 + [256] * 7


def test_a_change_in_the_number_of_batches_is_refused(pool, tmp_path):
    data = {"train": toy("points", size=49)}
    pool.train(job(data=data), tmp_path / "run", stop_after=6)
    with pytest.raises(InputError, match="steps an epoch: 5 in the checkpoint, 4 now"):
        pool.train(job(data=data, train={"min_micro_batch_size": 2}), tmp_path / "run", resume=True)


def test_extra_state_comes_back_on_every_worker(pool, tmp_path):
    pool.train(job(model=toy("counting", gain=2.0)), tmp_path / "run", stop_after=3)
    run = pool.train(job(model=toy("counting", gain=1.0)), tmp_path / "run", resume=True)
    model = seeded(toys.counting, gain=2.0)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)


@pytest.mark.parametrize(
    ("samples", "whole_batch", "size"),
    [
        (49, False, 4),
        (49, True, 16),
        (400, False, 8),
        (3199, False, 32),
        (3200, False, 64),
        (None, False, 64),
    ],
)
def test_the_default_batch_suits_the_data(samples, whole_batch, size):
    assert TrainConfig().batch_size_for(samples, whole_batch) == size
    assert TrainConfig(batch_size=7).batch_size_for(samples, whole_batch) == 7


def test_a_small_data_set_takes_many_steps_by_default_and_resumes_with_its_batch(pool, tmp_path):
    config = job() | {"train": {"epochs": 1}}
    pool.train(config, tmp_path / "run", stop_after=2)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert [(event["batch_size"], event["total_steps"]) for event in run.events("started")] == [(4, 13)] * 2


def test_extra_state_that_is_no_tensor_comes_back(pool, tmp_path):
    config = job(model=toy("Warming"), distributed={"workers": 1})
    whole = pool.train(config, tmp_path / "whole")
    pool.train(config, tmp_path / "run", stop_after=4)
    assert pool.train(config, tmp_path / "run", resume=True).series("loss") == whole.series("loss")

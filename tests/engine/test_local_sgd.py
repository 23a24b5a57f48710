"""El Che against single-process simulations of the same windows."""

import copy

import pytest
import torch

from mpt.distributed.averaging import LATE_DAMPING
from tests.support import toys
from tests.support.oracle import (
    assert_weights,
    in_order,
    job,
    loss_of,
    plain_loop,
    recorded,
    recording,
    seeded,
    sgd,
    toy,
)


def el_che(workers=2, **keys):
    return {"distributed": {"policy": "el-che", "workers": workers, "el_che": keys}}


SIZE = 110


def one_epoch(folder):
    config = recording(folder, SIZE)
    config["data"]["shuffle"] = False
    return {**config, "train": {"epochs": 1, "eval_every": 5}}


def windows_of(run, folder):
    """For each window, each rank's list of batches, as the workers recorded them."""
    passes, windows, done = [[indices for indices, *_ in own] for own in recorded(folder)], [], 0
    for stop in run.series("step"):
        wanted, window = set(range(12 * done, min(SIZE, 12 * stop))), []
        for own in passes:
            window.append([])
            while own and set(own[0]) <= wanted:
                wanted -= set(own[0])
                window[-1].append(own.pop(0))
        assert not wanted
        windows.append(window)
        done = stop
    return windows


def simulate(windows, late=(), clip=None, rate=lambda step: 0.1):
    """Replicas with their own optimizers. The averages of the `late` windows land a window later."""
    replicas = [seeded(toys.mlp) for _ in windows[0]]
    optimizers, pending = [sgd(replica.parameters()) for replica in replicas], None
    for number, window in enumerate(windows):
        for replica, optimizer, batches in zip(replicas, optimizers, window, strict=True):
            if batches:

                def step(number, optimizer, own=replica, batches=batches):
                    optimizer.param_groups[0]["lr"] = rate(batches[number][0] // 12)
                    torch.nn.utils.clip_grad_norm_(own.parameters(), clip or 1e9)

                plain_loop(replica, toys.points(SIZE), batches, optimizer, before_step=step)
        states = [replica.state_dict() for replica in replicas]
        if pending:
            for state, sent in zip(states, pending[1], strict=True):
                for name, tensor in state.items():
                    tensor += LATE_DAMPING * (pending[0][name] - sent[name])
        work = [sum(map(len, batches)) for batches in window]
        mean = {
            name: sum(w * s[name] for w, s in zip(work, states, strict=True)) / sum(work)
            for name in states[0]
        }
        pending = (mean, copy.deepcopy(states)) if number in late else None
        if not pending:
            for replica in replicas:
                replica.load_state_dict(mean)
    return replicas[0]


UNEQUAL = [{"device": "cpu", "micro_batch_size": 100}, {"device": "cpu", "slowdown": 3}, {"device": "cpu"}]


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("local_batch", ["whole", "share"])
@pytest.mark.parametrize(("workers", "clip"), [(2, None), (3, 0.2)])
def test_averaged_weights_equal_a_simulation(pool, tmp_path, workers, clip, local_batch, shared_memory):
    keys = el_che(UNEQUAL[:workers], local_batch=local_batch, anchor=2, max_anchor=2)
    config = job(
        one_epoch(tmp_path),
        keys,
        data={"val": toy("Numbered")},
        train={"max_grad_norm": clip},
        schedule={"name": "linear"},
        distributed={"shared_memory": shared_memory},
    )
    run = pool.train(config, tmp_path / "run")
    model = simulate(windows_of(run, tmp_path), clip=clip, rate=lambda step: 0.1 * (1 - step / 10))
    assert_weights(run.weights(), model)
    assert run.metrics["val_loss"] == pytest.approx(
        loss_of(model, toys.points(), slice(None)).item(), abs=1e-5
    )
    assert {5, 10} <= set(run.series("step"))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_late_averages_equal_a_simulation(pool, tmp_path, shared_memory):
    keys = el_che(anchor=1, max_anchor=1, overlap=True)
    config = job(one_epoch(tmp_path), keys, distributed={"shared_memory": shared_memory})
    run = pool.train(config, tmp_path / "run")
    windows = windows_of(run, tmp_path)
    # A validation waits for the sync in flight, then averages at once, by the work since the last one.
    model = simulate_with_settling(windows, settle_after={4, 9})
    assert_weights(run.weights(), model)
    assert run.notes("overlap")


def simulate_with_settling(windows, settle_after):
    extended, late, since = [], [], []
    for number, window in enumerate(windows):
        late.append(len(extended))
        extended.append(window)
        since.append(window)
        if number in settle_after:
            extended.append([Idle(batch for each in since for batch in each[rank]) for rank in (0, 1)])
            since = []
    return simulate(extended, late)


class Idle(list):
    """Counts as this work in an average, and trains on nothing."""

    def __bool__(self):
        return False


@pytest.mark.parametrize("local_batch", ["whole", "share"])
@pytest.mark.parametrize("micro", ["auto", 5])
def test_averaged_gradients_equal_a_plain_loop_on_large_batches(pool, tmp_path, local_batch, micro):
    keys = el_che(UNEQUAL[1:], average="gradients", local_batch=local_batch, anchor=2, max_anchor=2)
    run = pool.train(job(keys, train={"micro_batch_size": micro, "max_grad_norm": 0.3}), tmp_path / "run")
    stops = run.series("step")
    large = [sum(in_order()[start:stop], []) for start, stop in zip([0, *stops], stops, strict=False)]  # noqa: RUF017
    model = seeded(toys.mlp)
    plain_loop(
        model,
        toys.points(),
        large,
        before_step=lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3),
    )
    assert len(large) < 10
    assert_weights(run.weights(), model)
    assert f"effective batch is {len(large[0])} samples" in run.notes("effective-batch")[0]["message"]


@pytest.mark.parametrize("keys", [el_che(1), el_che(max_anchor=0)], ids=["one-worker", "max-anchor-0"])
def test_it_runs_as_balanced_where_there_is_no_window(pool, tmp_path, keys):
    run = pool.train(job(keys), tmp_path / "run")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)
    assert run.events("started")[0]["policy"] == "balanced"


@pytest.mark.parametrize("average", ["weights", "gradients"])
@pytest.mark.parametrize("local_batch", ["whole", "share"])
def test_a_large_anchor_stays_within_an_epoch(pool, tmp_path, average, local_batch):
    keys = el_che(UNEQUAL, anchor=100, average=average, local_batch=local_batch)
    run = pool.train(job(recording(tmp_path, 26), keys, train={"eval_every": None}), tmp_path / "run")
    assert run.series("step") == [3, 6]
    seen = sorted(index for own in recorded(tmp_path) for indices, *_ in own for index in indices)
    assert seen == sorted(list(range(26)) * 2)


@pytest.mark.parametrize("average", ["weights", "gradients"])
@pytest.mark.parametrize("local_batch", ["whole", "share"])
@pytest.mark.parametrize("cast_model", [False, True])
def test_unlike_precisions_train_together(pool, tmp_path, average, local_batch, cast_model):
    workers = [{"device": "cpu", "precision": name} for name in ("fp16", "bf16", "fp32")]
    config = job(
        el_che(workers, average=average, local_batch=local_batch, anchor=2, max_anchor=2),
        model=toy("mlp", norm=True),
        data={"train": toy("points", size=240), "val": toy("points", seed=1)},
        train={"batch_size": 24, "epochs": 3, "max_grad_norm": 1.0, "micro_batch_size": 6},
        precision={"cast_model": cast_model, "scaler": {"initial_scale": 1024}},
    )
    run = pool.train(config, tmp_path / "run")
    assert run.metrics["val_loss"] < 0.75
    assert run.weights()["1.num_batches_tracked"].dtype == torch.int64


def test_one_workers_overflows_do_not_poison_the_average(pool, tmp_path):
    workers = [{"device": "cpu", "precision": "bf16"}, {"device": "cpu", "precision": "fp16"}]
    config = job(
        el_che(workers, local_batch="whole", anchor=1, max_anchor=1),
        step=toy("scaled_step", factor=1e30, only_rank=1),
        train={"steps": 2},
    )
    run = pool.train(config, tmp_path / "run")
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(), in_order()[:1])
    assert_weights(run.weights(), model, 1e-3)
    own = [worker["scaler"] for worker in run.progress["workers"]]
    assert own[0] is None
    assert own[1] == run.progress["scaler"]
    assert (own[1]["loss_scale"], own[1]["overflow_steps"], run.progress["skipped_steps"]) == (32768, 1, 1)


def test_a_hint_sets_the_first_window(pool, tmp_path):
    keys = el_che(local_batch="whole", anchor=10, speed_hint={"slow_rank": 1, "ratio": 2.3})
    config = job(keys, data={"train": toy("points", size=66)}, train={"batch_size": 2, "epochs": 1})
    run = pool.train(config, tmp_path / "run")
    assert [worker["samples"] for worker in run.progress["workers"]] == [46, 20]


@pytest.mark.parametrize("overlap", [False, True])
def test_batch_norm_statistics_are_averaged_by_work(pool, tmp_path, overlap):
    hint = {"slow_rank": 1, "ratio": 3}
    keys = el_che(local_batch="whole", anchor=1, speed_hint=hint, overlap=overlap)
    config = job(keys, model=toy("mlp", norm=True), optimizer={"name": "sgd", "lr": 0}, train={"steps": 4})
    weights = pool.train(config, tmp_path / "run").weights()
    fast, slow = seeded(toys.mlp, norm=True), seeded(toys.mlp, norm=True)
    for model, batch in zip([fast, fast, slow, fast], in_order(), strict=False):
        loss_of(model, toys.points(), batch)
    for name in "running_mean", "running_var":
        torch.testing.assert_close(
            weights[f"1.{name}"], 0.75 * getattr(fast[1], name) + 0.25 * getattr(slow[1], name)
        )
    assert weights["1.num_batches_tracked"].item() in (2, 3)


def test_a_batch_that_both_shares_skip_counts_once(pool, tmp_path):
    config = job(
        el_che(anchor=3, max_anchor=3),
        data={"train": toy("points", poisoned=[*range(12)])},
        train={"steps": 3},
    )
    assert pool.train(config, tmp_path / "run").progress["skipped_steps"] == 1


def test_each_worker_resumes_with_its_own_optimizer(pool, tmp_path):
    config = job(one_epoch(tmp_path), el_che(anchor=2, max_anchor=2))
    pool.train(config, tmp_path / "run", stop_after=2)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert_weights(run.weights(), simulate(windows_of(run, tmp_path)))

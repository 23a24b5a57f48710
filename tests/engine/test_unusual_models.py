import json

import pytest
import torch

from mpt.errors import InputError
from mpt.worker.retry import RetryNeeded
from tests.support import toys
from tests.support.oracle import assert_weights, in_order, job, plain_loop, seeded, sgd, toy


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_that_moves_its_weights_still_gets_its_updates(pool, tmp_path, workers):
    run = pool.train(job(model=toy("Moving"), distributed={"workers": workers}), tmp_path / "run")
    model = seeded(toys.Moving)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)


def test_a_module_with_no_shape_yet_is_refused(pool, tmp_path):
    with pytest.raises(InputError, match="Call the model once"):
        pool.train(job(model=toy("lazy")), tmp_path / "run")


@pytest.mark.long
def test_a_compiled_model_keeps_its_names_and_its_maths(pool, tmp_path):
    config = job(train={"compile": True, "batch_size": 32}, distributed={"policy": "balanced"})
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(), [range(32), range(32, 50)] * 2)
    assert_weights(pool.train(config, tmp_path / "run").weights(), model)


def test_profile_writes_a_trace_for_each_worker(pool, tmp_path):
    run = pool.train(job(), tmp_path / "run", profile=True)
    for rank in 0, 1:
        trace = json.loads((run.folder / "profile" / f"rank{rank}.json").read_text())
        assert any(event.get("name") == "aten::addmm" for event in trace["traceEvents"])


def test_a_pass_that_never_fits_asks_for_a_leaner_plan(pool, tmp_path):
    with pytest.raises(RetryNeeded, match="even on the smallest pass"):
        pool.train(job(model=toy("Cramped", room=0)), tmp_path / "run")


def test_validation_follows_a_shrunk_micro_batch(pool, tmp_path):
    config = job(
        model=toy("Cramped", room=2, after=20),
        data={"val": toy("points")},
        train={"epochs": 4, "eval_every": None},
    )
    assert len(pool.train(config, tmp_path / "run").events("validated")) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_steps_own_backward_is_not_trained_on(pool, tmp_path, workers):
    run = pool.train(job(step=toy("adversarial_step"), distributed={"workers": workers}), tmp_path / "run")
    model = seeded(toys.mlp)
    optimizer = sgd(model.parameters())
    for batch in in_order():
        toys.adversarial_step(model, toys.points()[batch]).backward()
        optimizer.step()
    assert_weights(run.weights(), model)


def test_frozen_weights_that_the_step_moves_are_saved(pool, tmp_path):
    run = pool.train(job(model=toy("Teaching")), tmp_path / "run")
    model = seeded(toys.Teaching)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)
    assert "teacher" in run.notes("frozen-moved")[0]["message"]


def test_a_forward_that_writes_weights_is_said(pool, tmp_path):
    run = pool.train(job(model=toy("renormed"), data={"train": toy("sentences")}), tmp_path / "run")
    assert run.notes("writes-weights")


def test_an_odd_share_that_never_fits_is_not_retried_for_ever(pool, tmp_path):
    config = job(model=toy("Cramped", room=2), train={"batch_size": 10, "min_micro_batch_size": 2})
    with pytest.raises(RetryNeeded):
        pool.train(config, tmp_path / "run")


def test_weights_that_share_a_gradients_memory_are_each_clipped_once(pool, tmp_path):
    config = job(model=toy("Twins"), train={"max_grad_norm": 0.1}, distributed={"workers": 1})
    model = seeded(toys.Twins)
    plain_loop(model, toys.points(), before_step=lambda *_: clip_copies(model, 0.1))
    assert_weights(pool.train(config, tmp_path / "run").weights(), model)


def clip_copies(model, limit):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clone()
    torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

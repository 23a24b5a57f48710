"""`schedule.name: plateau` against torch's own in a plain loop, and `train.early_stopping`."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mpt.bench.trial import NO_VALIDATION, Trial
from mpt.checkpoint.weights import load_weights
from mpt.config import parse_config
from mpt.config.optimizer import ScheduleConfig
from mpt.config.train import Best
from mpt.errors import InputError
from mpt.optim.schedule import ReduceOnPlateau
from mpt.runs.load import load_run
from mpt.runs.migration import read_run_config, with_defaults_of
from tests.support import toys
from tests.support.oracle import assert_weights, in_order, job, loss_of, plain_loop, seeded, sgd, toy

# The validation points follow another draw, and 40 units overfit 50 samples within a few epochs.
VALIDATED = {"data": {"val": toy("points", size=20, seed=3)}, "train": {"epochs": 8, "eval_every": 2}}
PLATEAU = {"name": "plateau", "factor": 0.5, "patience": 1}


def validation_loss(model):
    with torch.no_grad():
        return loss_of(model, toys.points(size=20, seed=3), list(range(20))).item()


def plain_run(scheduler=None):
    """The model, and its validation loss after every second step."""
    model, losses, steps = seeded(toys.mlp), [], []
    optimizer = sgd(model.parameters())
    plateau = scheduler and scheduler(optimizer)

    def after_step():
        steps.append(optimizer.param_groups[0]["lr"])
        if len(steps) % 2 == 0:
            losses.append(validation_loss(model))
            if plateau:
                plateau.step(losses[-1])

    plain_loop(model, toys.points(), in_order(epochs=8), optimizer, after_step=after_step)
    return model, losses, steps


@given(
    values=st.lists(st.sampled_from([0.5, 0.99995, 1.0, 1.00005, 1.5, 2.0, math.nan]), max_size=25),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(0, 3),
)
def test_the_rule_is_torchs(values, mode, patience):
    section = ScheduleConfig(name="plateau", factor=0.5, patience=patience, min_lr_ratio=0.1)
    ours = ReduceOnPlateau(section, Best(mode=mode), warmup=0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, patience, min_lr=0.1)
    for step, value in enumerate(values):
        ours.observe(step, value)
        theirs.step(value)
        assert ours(step) == optimizer.param_groups[0]["lr"]


def test_plateau_gives_torchs_rates_and_weights_on_two_workers_and_across_a_resume(pool, tmp_path):
    model, _, rates = plain_run(
        lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=1)
    )
    config = job(VALIDATED, schedule=PLATEAU)
    # Stopped between the first cut and the second, when one validation has failed to improve.
    cuts = [step for step in range(1, len(rates)) if rates[step] < rates[step - 1]]
    pool.train(config, tmp_path / "run", stop_after=cuts[1] - 1)
    run = pool.train(config, tmp_path / "run", resume=True)
    assert run.series("lr") == pytest.approx(rates)
    assert_weights(run.weights(), model)
    assert [note["step"] for note in run.notes("plateau")][:2] == cuts[:2]
    assert not run.notes("lr-jump")


def stopping_step(losses, patience, min_delta):
    best, misses = math.inf, 0
    for number, loss in enumerate(losses, 1):
        best, misses = (loss, 0) if loss < best - min_delta else (best, misses + 1)
        if misses == patience:
            return 2 * number
    raise AssertionError("the toy job never stops improving")


@pytest.mark.parametrize("min_delta", [0, 0.1])
def test_early_stopping_ends_the_run_at_the_same_step_across_a_resume(pool, tmp_path, min_delta):
    expected = stopping_step(plain_run()[1], 3, min_delta)
    config = job(VALIDATED, train={"early_stopping": {"patience": 3, "min_delta": min_delta}})
    # The signal cuts a validation short, which the resume owes.
    assert pool.train(config, tmp_path / "run", stop_after=expected - 2).outcome.reason == "signal"
    run = pool.train(config, tmp_path / "run", resume=True)
    assert (run.outcome.reason, run.progress["step"]) == ("completed", expected)
    assert f"Stopped early at step {expected}" in run.outcome.message
    losses = plain_run()[1][: expected // 2]
    best = 2 * (losses.index(min(losses)) + 1)
    assert_weights(run.weights(), trained_for(best))
    assert_weights(load_weights(run.folder, "latest"), trained_for(expected))
    assert load_run(run.folder).final_metrics["val_loss"] == pytest.approx(min(losses), rel=1e-4)


def trained_for(steps):
    model = seeded(toys.mlp)
    plain_loop(model, toys.points(), in_order(epochs=8)[:steps])
    return model


@pytest.mark.parametrize("restore_best", [True, False])
def test_patience_that_runs_out_at_the_last_step_counts_as_an_early_stop(pool, tmp_path, restore_best):
    last = stopping_step(plain_run()[1], 1, 0)
    stopping = {"patience": 1, "restore_best": restore_best}
    config = job(VALIDATED, train={"epochs": None, "steps": last, "early_stopping": stopping})
    assert_weights(pool.train(config, tmp_path / "run").weights(), trained_for(last - 2 * restore_best))


def test_a_run_of_an_earlier_release_keeps_its_last_weights_its_loss_and_its_negatives(tmp_path):
    def parsed(**train):
        return parse_config(job(VALIDATED, train=train), tmp_path)

    new = parsed(early_stopping={"patience": 1})
    (tmp_path / "config.yaml").write_text(
        json.dumps(job(VALIDATED, train={"early_stopping": {"patience": 1}}))
    )
    train = with_defaults_of(read_run_config(tmp_path / "config.yaml"), new).train
    assert (train.early_stopping.restore_best, train.own_loss_terms, train.mask_duplicates) == (False,) * 3
    assert with_defaults_of(parsed(), new).train.early_stopping.restore_best


def test_a_stopped_run_goes_on_only_with_more_patience(pool, tmp_path):
    def train(patience, **options):
        config = job(VALIDATED, train={"early_stopping": {"patience": patience}}, distributed={"workers": 1})
        return pool.train(config, tmp_path / "run", **options).progress["step"]

    losses = plain_run()[1]
    assert train(1) == train(1, resume=True) == stopping_step(losses, 1, 0)
    assert train(3, resume=True) == stopping_step(losses, 3, 0)


def test_a_metric_that_validation_lacks_is_said_once(pool, tmp_path):
    layer = {"checkpoint": {"best": {"metric": "val_los"}}, "schedule": PLATEAU, "train": {"epochs": 1}}
    [note] = pool.train(job(VALIDATED, layer), tmp_path / "run").notes("plateau-metric")
    assert "val_loss" in note["message"]


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ({"data": {"val": None}}, "needs validation data"),
        ({"checkpoint": {"best": None}}, "checkpoint.best"),
        ({"train": {"eval_every": None}}, "train.eval_every"),
    ],
)
def test_with_nothing_to_watch_it_is_refused(pool, tmp_path, layer, said):
    for asked in {"schedule": PLATEAU}, {"train": {"early_stopping": {"patience": 1}}}:
        with pytest.raises(InputError, match=said):
            pool.train(job(VALIDATED, asked, layer, distributed={"workers": 1}), tmp_path / "run")


def test_a_benchmarks_trials_need_no_validation(tmp_path):
    config = parse_config(job(VALIDATED, schedule=PLATEAU, train={"early_stopping": {}}), tmp_path)
    timed = Trial.of(config, NO_VALIDATION).config
    assert (timed.schedule.name, timed.train.early_stopping) == ("constant", None)


def test_scores_on_other_validation_data_do_not_compete(pool, tmp_path):
    """The first data is the training data, whose loss no later validation beats."""
    train = {"epochs": 4, "eval_every": 5, "early_stopping": {"patience": 2}}
    pool.train(job(data={"val": toy("points")}, train=train), tmp_path / "run", stop_after=12)
    other = job(data={"val": toy("wrong_points")}, train=train | {"early_stopping": {"patience": 1}})
    pool.train(other, tmp_path / "run", resume=True, stop_after=5)
    run = pool.train(other, tmp_path / "run", resume=True)
    assert [event["step"] for event in run.events("validated")] == [5, 10, 15, 20]
    assert_weights(run.weights(), load_weights(run.folder, "15"), 0)

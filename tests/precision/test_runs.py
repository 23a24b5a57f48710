"""Real training runs: planted faults, the fixes offered for them, and each key of `precision`."""

import inspect
import itertools
import json
import shlex

import pytest
import torch
import yaml

from mpt.config import dump_config, parse_config, with_overrides
from tests.support import faults, toys

FAULTS, TOYS = faults.__file__, toys.__file__


@pytest.fixture
def train(pool, tmp_path):
    numbers = itertools.count()

    def train(model, *overrides, **job_fields):
        mapping = {
            "model": {"target": f"{FAULTS}:{model}"},
            "data": {"train": {"target": f"{TOYS}:points", "args": {"size": 64}}, "shuffle": False},
            "optimizer": {"name": "sgd", "lr": 0.05},
            "train": {"steps": 12, "batch_size": 16},
            "precision": {"mode": "fp16", "max_skipped_steps": 10, "scaler": {"initial_scale": 1024}},
        }
        config = with_overrides(parse_config(mapping, tmp_path), shlex.split(" ".join(overrides)))
        return pool.train(yaml.safe_load(dump_config(config)), tmp_path / str(next(numbers)), **job_fields)

    return train


def alarms(run):
    """The notes that a healthy run lacks. A timing decides which of two notes an emulated precision gets."""
    expected = ("slow-precision", "emulated-precision", "batch-norm", "epoch-overflows")
    return [note for note in run.notes() if note["code"] not in expected]


def assert_healthy(run):
    assert (run.outcome.reason, alarms(run)) == ("completed", [])
    assert run.progress["skipped_steps"] < 6


def moved(run, other):
    return {name for name, weight in run.weights().items() if not weight.equal(other.weights()[name])}


FIXED = "precision.scaler.strategy=fixed"
LOG_STEP = f"step={shlex.quote(FAULTS)}:log_of_underflow"


@pytest.mark.parametrize(
    ("model", "setting", "code", "words", "fix"),
    [
        ("forward_overflow", "", "forward-overflow", ['"loud"', "cannot help", "bf16"], '=["loud"]'),
        ("forward_overflow", "precision.cast_model=true", "forward-overflow", ['"loud"'], '=["loud"]'),
        ("spreading_overflow", "", "forward-overflow", ['"loud"'], '=["loud","next"]'),
        ("backward_overflow", "", "backward-overflow", ['"steep"', "backward"], "fp32_modules"),
        ("around", LOG_STEP, "forward-overflow", ["the loss (log, at faults.py:"], '=["head"]'),
        ("around", f"{FIXED} precision.scaler.initial_scale=2**24", "scale-too-high", ["fixed"], "dynamic"),
    ],
)
def test_a_fatal_fault_is_named_and_its_fix_completes_the_run(train, model, setting, code, words, fix):
    broken = train(model, setting)
    [note] = alarms(broken)
    assert (broken.outcome.reason, note["code"], note["rank"]) == ("diverged", code, 0)
    assert all(word in note["message"] for word in words), note["message"]
    assert fix in note["fix"]
    cured = train(model, setting, note["fix"], "train.steps=30")
    assert cured.outcome.reason == "completed"
    assert max(cured.series("skipped"), default=0) < 20


def test_the_fix_is_for_the_worker_at_fault(train):
    workers = "'distributed.workers=[{device: cpu, precision: bf16}, {device: cpu, precision: fp16}]'"
    [note] = alarms(train("lasting_overflow", workers))
    assert (note["rank"], note["fix"]) == (1, "distributed.workers.1.precision=bf16")
    assert_healthy(train("lasting_overflow", workers, note["fix"]))


@pytest.mark.parametrize("mode", ["fp16", "fp32"])
def test_bad_samples_are_named_by_index(train, mode):
    settings = f"precision.mode={mode} distributed.workers=2 distributed.policy=ddp train.micro_batch_size=4"
    run = train("healthy", settings, "data.train.args.poisoned=[13,40]")
    assert run.outcome.reason == "completed"
    assert [(note["code"], note["rank"], note["fix"]) for note in alarms(run)] == [("bad-input", 1, None)] * 2
    assert ["sample 13 " in alarms(run)[0]["message"], "sample 40 " in alarms(run)[1]["message"]] == [
        True
    ] * 2


def test_a_log_of_zero_is_traced_to_its_line_and_no_precision_is_offered(train):
    [note] = alarms(train("around", f"loss={shlex.quote(FAULTS)}:log_of_zero"))
    line = inspect.getsourcelines(faults.log_of_zero)[1] + 1
    assert f"forward pass, in the loss (log, at faults.py:{line})" in note["message"]
    assert note["fix"] is None


def test_a_gradient_that_is_infinite_in_fp32_too_is_traced_to_its_module(train):
    [note] = alarms(train("root_of_zero", "precision.mode=bf16"))
    assert 'backward pass, in module "root" (SqrtBackward0)' in note["message"]


@pytest.mark.parametrize(("model", "fix"), [("vanishing", "initial_scale"), ("hopelessly_vanishing", "bf16")])
def test_underflow_is_reported_by_module_and_its_fix_brings_the_gradients_back(train, model, fix):
    settings = f"{FIXED} precision.scaler.initial_scale=1 optimizer.name=adam optimizer.eps=1e-30"
    starved = train(model, settings)
    [note], [sampled] = alarms(starved), starved.events("rangesampled")
    flushed = {each["module"]: each["flushed"] for each in sampled["modules"]}
    assert (flushed["stem"], flushed["head"]) == (1, 0)
    assert '100% in "stem"' in note["message"] and "head" not in note["message"]
    assert fix in note["fix"]
    cured = train(model, settings, note["fix"])
    assert_healthy(cured)
    assert "stem.weight" in moved(cured, starved)


def test_little_headroom_is_mentioned(train):
    [note] = alarms(train("near_the_limit"))
    assert (note["code"], note["severity"]) == ("little-headroom", "info")
    assert '"up"' in note["message"]


def test_settling_is_no_alarm_and_diagnosis_changes_no_result(train):
    watched, blind = (
        train("healthy", f"precision.scaler.initial_scale=2**21 precision.diagnose={on}")
        for on in (True, False)
    )
    assert_healthy(watched)
    assert watched.progress["skipped_steps"] >= 2
    assert (len(watched.events("rangesampled")), blind.events("rangesampled")) == (1, [])
    assert moved(watched, blind) == set()


def test_a_masked_micro_batch_is_not_blamed_for_a_settling_scale(train):
    data = json.dumps({"target": f"{TOYS}:sentences", "args": {"masked": [0, 1, 2, 3]}})
    settings = [
        f"data.train={data}",
        "data.train.args.size=32",
        f"step={TOYS}:token_step",
        f"model.target={TOYS}:Language",
    ]
    assert_healthy(
        train("around", shlex.join(settings), "train.micro_batch_size=4 precision.scaler.initial_scale=2**21")
    )


@pytest.mark.parametrize(
    "setting", ["precision.mode=fp32", "precision.mode=fp16", "precision.cast_model=true"]
)
def test_a_model_built_in_half_trains_on_fp32_masters(train, setting):
    run = train("half_weights", setting, "train.steps=24")
    losses = run.series("loss")
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])
    assert all(
        each.dtype == torch.float32 and not each.equal(each.half().float()) for each in run.weights().values()
    )


def test_every_weight_learns_after_a_no_grad_pass_and_under_checkpointing(train):
    plain = train("Twice")
    tricky = train(
        "Twice", f"step={shlex.quote(FAULTS)}:teacher_first precision.gradient_checkpointing=[shared]"
    )
    assert moved(tricky, plain) == set()
    assert moved(tricky, train("Twice", "train.steps=1")) == set(plain.weights())


def told(run):
    return {name: values[-1] for name, values in run.events("steps")[-1]["scalars"].items()}


@pytest.mark.parametrize(
    ("setting", "changes"),
    [
        ("fp32_ops=[]", {"softmax": 2, "layer_norm": 2}),
        ("fp32_ops=[softmax,embedding]", {"layer_norm": 2, "embedding": 4}),
        ("fp32_ops=[layer_norm,reductions]", {"softmax": 2, "reductions": 4}),
        ("fp32_modules=[head]", {"output": 4}),
        ("cast_model=true", {"weight_bytes": 2}),
        ("gradient_checkpointing=[body]", {"calls": 2}),
        ("mode=fp32", {"output": 4, "embedding": 4, "reductions": 4}),
    ],
)
def test_each_key_changes_what_the_step_runs_in(train, setting, changes):
    usual = {"output": 2, "weight_bytes": 4, "softmax": 4, "layer_norm": 4, "embedding": 2, "reductions": 2}
    run = train("Telling", f"step={shlex.quote(FAULTS)}:telling_step precision.{setting} train.steps=3")
    assert told(run) == {**usual, "calls": 1, **changes}


@pytest.mark.parametrize(("setting", "size"), [("", 4), ("precision.fp32_ops=[]", 2)])
def test_a_listed_loss_gets_fp32_outputs(train, setting, size):
    assert train("around", f"loss={shlex.quote(FAULTS)}:loss_of_its_dtype", setting).series("loss")[0] == size


@pytest.mark.parametrize(("setting", "size"), [("", 4), ("precision.fp32_validation=false", 2)])
def test_validation_runs_in_fp32_unless_told_otherwise(train, setting, size):
    run = train("Telling", f"step={shlex.quote(FAULTS)}:telling_step data.val_fraction=0.25", setting)
    assert run.metrics["val_output"] == size


@pytest.mark.parametrize(
    ("model", "settings", "scales"),
    [
        ("around", "growth_interval=2 growth_factor=3 max_scale=5000", [1024, 3072, 3072, 5000]),
        ("around", "growth_interval=1 strategy=fixed", [1024] * 4),
        ("forward_overflow", "backoff_factor=0.25 min_scale=32", [256, 64, 32, 32]),
        ("forward_overflow", "max_consecutive_overflows=2", [512, 128, 32, 8]),
    ],
)
def test_each_key_of_the_scaler_shapes_its_history(train, model, settings, scales):
    keys = [f"precision.scaler.{each}" for each in settings.split()]
    assert train(model, *keys, "train.steps=4").series("scale") == scales


def test_auto_skips_fewer_steps_than_dynamic(train):
    settings = "train.steps=40 precision.scaler.growth_interval=1 precision.scaler.strategy="
    dynamic, auto = (
        train("around", settings + each).progress["skipped_steps"] for each in ("dynamic", "auto")
    )
    assert auto * 4 <= dynamic > 0


def test_max_skipped_steps_ends_the_run_after_its_explanation(train):
    run = train("forward_overflow", "precision.max_skipped_steps=2")
    assert (run.outcome.reason, run.progress["skipped_steps"], len(alarms(run))) == ("diverged", 2, 1)


def test_check_compares_the_precisions(train):
    [compared] = train("forward_overflow", "precision.mode=fp32", check=True).events("compared")
    cosines = {trial["precision"]: trial["gradient_cosine"] for trial in compared["trials"]}
    assert cosines == {"fp32": pytest.approx(1), "bf16": pytest.approx(1, abs=0.01), "fp16": None}

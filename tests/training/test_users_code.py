"""Whatever works in a plain loop gives the plain loop's result, or mpt warns before training."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpt.errors import InputError
from tests.support import oracle, parts, toys
from tests.support.oracle import assert_weights, job, seeded, toy
from tests.support.sharded import needs_fsdp

ABOUT_SPEED = ("unpaid-worker", "slow-worker", "sync-bound")


def part(name, **args):
    return {"target": f"tests.support.parts:{name}", "args": args}


def config_of(layers=(), step="mean_step", data="plain", workers=1, micro="auto", **sections):
    return job(
        {
            "model": part("model", layers=list(layers)),
            "step": part(step) if isinstance(step, str) else step,
            "data": {"train": part("Samples", kind=data), "collate": part("collate"), "loader_workers": 0},
            "train": {"steps": 5, "batch_size": 8, "micro_batch_size": micro},
            "distributed": {"workers": workers},
        },
        **sections,
    )


def plain(layers=(), step="mean_step", data="plain"):
    function = getattr(parts, step)
    function = function() if isinstance(function, type) else function
    return parts.plain_loop(seeded(parts.model, layers=layers), function, parts.Samples(data))


def warnings(run):
    return {n["code"] for n in run.notes() if n["severity"] == "warning"} - set(ABOUT_SPEED)


def agrees(run, model):
    weights = run.weights()
    return all(torch.allclose(weights[n], value, atol=1e-5) for n, value in model.state_dict().items())


@st.composite
def jobs(draw):
    """Mostly of exact parts, since one warning would excuse all the others."""
    layers = draw(st.lists(st.sampled_from(list(parts.EXACT_LAYERS)), max_size=3, unique=True))
    step, data = draw(st.sampled_from(parts.EXACT_STEPS)), draw(st.sampled_from(parts.EXACT_DATA))
    other = draw(st.sampled_from([None] * 8 + [*parts.OTHER_LAYERS, *parts.OTHER_STEPS, *parts.OTHER_DATA]))
    if other in parts.OTHER_LAYERS:
        layers.insert(draw(st.integers(0, len(layers))), other)
    step, data = other if other in parts.OTHER_STEPS else step, other if other in parts.OTHER_DATA else data
    worker = st.fixed_dictionaries(
        {"device": st.just("cpu"), "slowdown": st.sampled_from([1, 3])},
        optional={"micro_batch_size": st.integers(1, 4)},
    )
    distributed = {
        "workers": draw(st.lists(worker, min_size=1, max_size=3)),
        "policy": draw(st.sampled_from(["ddp", "balanced"])),
        "shared_memory": draw(st.booleans()),
    }
    return (layers, step, data), distributed, other is None


def check_job(pool, folder, drawn):
    choices, distributed, exact = drawn
    run = pool.train(config_of(*choices, distributed=distributed), folder / "run")
    if exact:
        assert_weights(run.weights(), plain(*choices))
        assert not warnings(run)
    else:
        assert warnings(run) or agrees(run, plain(*choices))


@settings(max_examples=20)
@given(jobs())
def test_any_job_gives_the_plain_loops_weights_or_a_warning(pool, tmp_path_factory, drawn):
    check_job(pool, tmp_path_factory.mktemp("job"), drawn)


@pytest.mark.long
@settings(max_examples=150)
@given(jobs())
def test_many_more_jobs(pool, tmp_path_factory, drawn):
    check_job(pool, tmp_path_factory.mktemp("job"), drawn)


@pytest.mark.parametrize(
    "choices",
    [
        {"layers": ["position-cache", "hook-once", "warm-up", "global-warm-up", "first-batch", "act-norm"]},
        {"layers": ["teacher", "memory", "spectral-norm", "own-noise"], "step": "AnnealedStep"},
        {"layers": ["idle-dropout", "idle-batch-norm", "running-mean"], "data": "counting"},
        {"data": "own-generator"},
        {"data": "in-place"},
    ],
)
def test_on_one_device_only_real_steps_leave_a_mark(pool, tmp_path, choices):
    run = pool.train(config_of(**choices, precision={"mode": "fp32"}), tmp_path / "run")
    assert_weights(run.weights(), plain(**choices))
    assert warnings(run) <= {"frozen-moved"}


@pytest.mark.parametrize(
    ("layer", "split", "codes"),
    [
        ("running-mean", {"workers": 2}, set()),
        ("running-mean", {"micro": 4}, {"split-state"}),
        ("warm-up", {"workers": 2}, set()),
        ("warm-up", {"micro": 3, "data": "unreadable"}, {"split-state"}),
        ("warm-up", {"workers": 2, "data": "gap"}, {"split-state"}),
        ("buffer-warm-up", {"workers": 2, "data": "gap"}, set()),
        ("running-mean", {"workers": 2, "data": "gap"}, set()),
        ("running-mean", {"workers": 3, "data": "gap"}, set()),
        ("running-mean", {"workers": 2, "data": "gap", "distributed": {"sharding": "optimizer"}}, set()),
        pytest.param(
            "running-mean",
            {"workers": 2, "data": "gap", "distributed": {"sharding": "full"}},
            set(),
            marks=needs_fsdp,
        ),
        ("position-cache", {"workers": 2, "data": "gap"}, set()),
        ("memory", {"workers": 2}, {"split-state"}),
        ("late-mean", {"workers": 2}, {"unlike-buffers"}),
        ("spectral-norm", {"micro": 4}, {"split-state"}),
        ("spectral-norm", {"workers": 2}, set()),
        ("follower", {"micro": 4}, {"split-state"}),
        ("follower", {"workers": 2}, set()),
        ("clamped-gradient", {"micro": 4}, {"coupled-samples"}),
        ("clamped-gradient", {"micro": 3, "step": "masked_step"}, {"coupled-samples"}),
        ("clamped-gradient", {"workers": 2, "step": "slope_step"}, {"coupled-samples"}),
    ],
)
def test_state_is_warned_of_just_where_the_split_changes_it(pool, tmp_path, layer, split, codes):
    run = pool.train(config_of([layer], **split), tmp_path / "run")
    assert warnings(run) == codes
    choices = {key: split[key] for key in ("step", "data") if key in split}
    assert agrees(run, plain([layer], **choices)) == (not codes)


def test_validation_and_replays_leave_no_mark(pool, tmp_path):
    """fp16 replays its first step to sample the ranges."""
    choices = {"layers": ["position-cache", "warm-up", "memory", "teacher"], "step": "AnnealedStep"}
    half = {"mode": "fp16", "scaler": {"initial_scale": 128}, "fp32_modules": ["4"]}
    probed = config_of(**choices, data="counting", precision=half, train={"eval_every": 2})
    probed["data"]["val"], probed["eval_step"] = part("Samples"), part("mean_step")
    run = pool.train(probed, tmp_path / "run")
    assert run.events("rangesampled") and len(run.events("validated")) == 3
    assert_weights(run.weights(), plain(**choices, data="counting"), 2e-3)


@pytest.mark.parametrize(("workers", "micro"), [(2, "auto"), (1, 4)])
def test_a_loss_that_couples_the_batch_is_warned_of_despite_its_draws(pool, tmp_path, workers, micro):
    step = part("contrastive_step", noise=0.3)
    run = pool.train(config_of(["dropout"], step, workers=workers, micro=micro), tmp_path / "run")
    (note,) = run.notes("coupled-samples")
    assert note["severity"] == "warning" and "batch_loss" in note["message"]


def test_random_draws_alone_are_not_taken_for_coupling(pool, tmp_path):
    config = config_of(["dropout", "own-noise"], "noisy_step", workers=2, micro=2)
    run = pool.train(config, tmp_path / "run", check=True)
    assert not warnings(run) and not run.notes("coupled-samples")


def test_a_coupled_loss_is_warned_of_once_memory_divides_the_batch(pool, tmp_path):
    config = config_of(step=part("contrastive_step"))
    assert not pool.train(config, tmp_path / "whole").notes("coupled-samples")
    config["step"] = part("tiring_step")
    assert {"out-of-memory", "coupled-samples"} <= warnings(pool.train(config, tmp_path / "run"))


@pytest.mark.parametrize("key", ["step", "eval_step"])
def test_a_collective_in_a_step_is_explained(pool, tmp_path, key):
    config = config_of(workers=3) | {key: part("reducing_step")}
    config["data"]["val"] = part("Samples")
    with pytest.raises(InputError, match=r"(?s)parts.py:\d+ calls torch.distributed.all_reduce.*batch_loss"):
        pool.train(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("model", "code"),
    [("shared_memory", "weight-views"), ("LateWeight", "late-weights"), ("Unfreezing", "unfrozen")],
)
def test_what_mpt_cannot_follow_is_warned_of(pool, tmp_path, model, code):
    assert code in warnings(pool.train(config_of(model=part(model)), tmp_path / "run"))


def test_a_layer_that_only_uncounted_samples_reach_still_moves(pool, tmp_path):
    config = job(
        model=toy("Branching"), data={"train": part("masked_where_rare")}, train={"micro_batch_size": 1}
    )
    model = seeded(toys.Branching)
    oracle.plain_loop(model, parts.masked_where_rare())
    assert_weights(pool.train(config, tmp_path / "run").weights(), model)


def test_a_step_that_differentiates_is_validated(pool, tmp_path):
    config = config_of(step="slope_step", workers=2)
    config["data"]["val"] = part("Samples")
    data = parts.Samples()
    expected = parts.slope_step(plain(step="slope_step"), parts.collate([data[i] for i in range(24)]))
    assert pool.train(config, tmp_path / "run").metrics["val_loss"] == pytest.approx(expected.item(), 1e-4)


def test_a_model_that_changes_itself_for_evaluation_is_changed_back(pool, tmp_path):
    config = config_of(model=part("Merging"), train={"eval_every": 2})
    config["data"]["val"] = part("Samples")
    expected = parts.plain_loop(seeded(parts.Merging), parts.mean_step, parts.Samples())
    assert_weights(pool.train(config, tmp_path / "run").weights(), expected)


@pytest.mark.parametrize("workers", [1, 3])
def test_sparse_adam_moves_the_rows_that_a_batch_touches(pool, tmp_path, workers):
    data = toy("sentences", size=12, masked=[4, 7])
    config = job(
        model=part("table"),
        data={"train": data},
        optimizer={"target": "torch.optim:SparseAdam", "lr": 0.1},
        train={"batch_size": 2, "micro_batch_size": 1, "epochs": 1},
        distributed={"workers": workers},
    )
    model = seeded(parts.table)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    oracle.plain_loop(model, toys.sentences(12, [4, 7]), oracle.in_order(12, 2, 1), optimizer)
    run = pool.train(config, tmp_path / "run")
    assert_weights(run.weights(), model)
    assert not warnings(run)


def test_an_optimizer_sees_what_was_set_on_a_parameter(pool, tmp_path):
    run = pool.train(config_of(model=part("tagged"), optimizer=part("tagged_sgd")), tmp_path / "run")
    model = seeded(parts.tagged)
    optimizer = parts.tagged_sgd([{"params": model.parameters()}])
    parts.plain_loop(model, parts.mean_step, parts.Samples(), optimizer=optimizer)
    assert_weights(run.weights(), model)


@pytest.mark.parametrize(("keeps", "warned"), [("list", False), ("attribute", True), ("set", True)])
def test_an_optimizer_that_would_not_resume_is_warned_of(pool, tmp_path, keeps, warned):
    run = pool.train(config_of(optimizer=part("Decaying", keeps=keeps)), tmp_path / "run")
    assert warnings(run) == ({"optimizer-state"} if warned else set())

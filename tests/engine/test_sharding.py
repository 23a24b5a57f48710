"""Sharded runs give a plain loop's result, and their checkpoints resume under any other arrangement."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mpt.errors import InputError, MptError
from tests.fastpath.test_training import job as chat_job
from tests.support import toys
from tests.support.oracle import assert_weights, in_order, job, loss_of, plain_loop, seeded, toy
from tests.support.sharded import Awkward, Stack, Taught, needs_fsdp, plan
from tests.support.tiny_lms import tiny_lm

UNEQUAL = [{"device": "cpu"}, {"device": "cpu", "slowdown": 3}, {"device": "cpu", "micro_batch_size": 1}]
CAPPED = [{"device": "cpu", "memory": "64GiB"}] * 2  # these load a model as it is stored, as a GPU does
ARRANGEMENTS = {
    "none": {"sharding": "none"},
    "optimizer": {"sharding": "optimizer"},
    "optimizer-each-pass": {"sharding": "optimizer", "keeps_gradients": False},
    "optimizer-offloaded": {"sharding": "optimizer", "offload": "optimizer"},
    "full": {"sharding": "full"},
    "full-offloaded": {"sharding": "full", "offload": "weights"},
}


def arrangements(*names):
    chosen = names or [name for name in ARRANGEMENTS if name != "none"]
    return [pytest.param(name, marks=needs_fsdp if "full" in name else ()) for name in chosen]


# 26 samples in batches of 12 end each epoch on a batch of 2, which leaves one of three workers nothing.
def samples():
    return toys.sentences(26, masked=range(12, 18))


def stack_job(*layers, **sections):
    data = toy("sentences", size=26, masked=list(range(12, 18)))
    base = {
        "model": {"target": "tests.support.sharded:Stack"},
        "data": {"train": data, "val": toy("sentences", size=7)},
        "optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-3},
        "train": {"max_grad_norm": 0.5},
        "ema": {"decay": 0.5},
        "distributed": {"workers": UNEQUAL, "policy": "balanced", "bucket_cap_mb": 2**-12},
    }
    return job(base, *layers, **sections)


def train(pool, config, folder, arrangement, model=Stack, cast_model=False, **options):
    workers = config["distributed"]["workers"]
    count = workers if isinstance(workers, int) else len(workers)
    given = plan(model(), workers=count, cast_model=cast_model, **ARRANGEMENTS[arrangement])
    return pool.train(config, folder, plan=given, **options)


@pytest.fixture(scope="module")
def oracle():
    """The model after a plain loop, and its moving average."""
    model = seeded(Stack)
    average = copy.deepcopy(model)

    def follow():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)

    plain_loop(
        model,
        samples(),
        in_order(26),
        torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3),
        before_step=lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        after_step=follow,
    )
    return model, average


@pytest.mark.parametrize("arrangement", arrangements())
def test_three_unequal_workers_give_a_plain_loops_result(pool, tmp_path, oracle, arrangement):
    run = train(pool, stack_job(preview="tests.support.sharded:draw"), tmp_path / "run", arrangement)
    for model, file, metric in zip(oracle, ("model", "ema"), ("val_loss", "val_ema_loss"), strict=True):
        assert_weights(load_file(run.folder / f"{file}.safetensors"), model)
        expected = loss_of(model, toys.sentences(7), list(range(7))).item()
        assert run.metrics[metric] == pytest.approx(expected, abs=1e-5)
    drawn = float(sorted(run.folder.rglob("outputs.txt"))[-1].read_text())
    assert drawn == pytest.approx(oracle[0](torch.arange(4)[None]).sum().item(), abs=1e-3)


@pytest.mark.parametrize("arrangement", arrangements("optimizer-offloaded", "full-offloaded"))
def test_a_lone_worker_offloads(pool, tmp_path, oracle, arrangement):
    run = train(pool, stack_job(distributed={"workers": 1}), tmp_path / "run", arrangement)
    assert_weights(run.weights(), oracle[0])


@needs_fsdp
def test_a_checkpoint_resumes_under_each_other_arrangement_and_other_workers(pool, tmp_path, oracle):
    legs = [("optimizer", 3), ("full", 2), ("none", 1), ("full", 3), ("optimizer", 2)]
    for number, (arrangement, workers) in enumerate(legs):
        config, last = (
            stack_job(data={"val": None}, distributed={"workers": workers}),
            number == len(legs) - 1,
        )
        run = train(
            pool, config, tmp_path / "run", arrangement, resume=number > 0, stop_after=None if last else 1
        )
    assert [event["step"] for event in run.events("started")] == [0, 1, 2, 3, 4]
    assert_weights(run.weights(), oracle[0])
    assert_weights(load_file(run.folder / "ema.safetensors"), oracle[1])


@pytest.mark.parametrize("arrangement", arrangements("optimizer", "full"))
def test_bf16_beside_fp16_is_as_close_as_without_sharding(pool, tmp_path, oracle, arrangement):
    workers = [{"device": "cpu", "precision": "bf16"}, {"device": "cpu", "precision": "fp16"}]
    precision = {"scaler": {"strategy": "auto", "initial_scale": 256}}
    config = stack_job(precision=precision, distributed={"workers": workers, "policy": "ddp"})
    plain, sharded = (train(pool, config, tmp_path / name, name) for name in ("none", arrangement))
    assert_weights(sharded.weights(), plain.weights())
    assert sharded.progress["scaler"] == plain.progress["scaler"]
    assert sharded.events("rangesampled") and not sharded.notes("replay-failed")


def test_half_working_weights_keep_their_fp32_masters(pool, tmp_path):
    config = stack_job(
        precision={"mode": "bf16", "cast_model": True}, distributed={"workers": 2, "policy": "ddp"}
    )
    plain, sharded = (train(pool, config, tmp_path / n, n, cast_model=True) for n in ("none", "optimizer"))
    assert_weights(sharded.weights(), plain.weights())
    assert sharded.metrics["val_loss"] == pytest.approx(plain.metrics["val_loss"], rel=0.02)


@pytest.mark.parametrize("arrangement", arrangements("optimizer", "full"))
def test_a_bad_sample_is_skipped_and_explained(pool, tmp_path, arrangement):
    config = job(data={"train": toy("points", poisoned=[13])}, train={"clip_value": 0.05})
    run = train(pool, config, tmp_path / "run", arrangement, toys.mlp)
    model = seeded(toys.mlp)
    clip = torch.nn.utils.clip_grad_value_
    plain_loop(model, toys.points(poisoned=[13]), before_step=lambda *_: clip(model.parameters(), 0.05))
    assert_weights(run.weights(), model)
    assert "13" in run.notes("bad-input")[0]["message"]


@pytest.mark.parametrize("arrangement", arrangements("optimizer-each-pass", "full"))
@pytest.mark.parametrize(
    "sections",
    [
        {"model": toy("mlp", norm=True), "train": {"micro_batch_size": 3}},
        {"step": toy("adversarial_step")},
        {"model": {**toy("mlp"), "freeze": ["0.*"]}, "precision": {"gradient_checkpointing": True}},
    ],
    ids=["batch-norm", "own-backward", "frozen"],
)
def test_unusual_jobs_end_as_they_do_unsharded(pool, tmp_path, arrangement, sections):
    def model():
        built = toys.mlp(**sections.get("model", {}).get("args", {}))
        built[0].requires_grad_("freeze" not in sections.get("model", {}))
        return built

    plain, sharded = (train(pool, job(sections), tmp_path / n, n, model) for n in ("none", arrangement))
    # BatchNorm on two samples magnifies rounding, and has variances in the hundreds.
    torch.testing.assert_close(sharded.weights(), plain.weights(), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_a_llama_on_the_fast_path_ends_as_it_does_unsharded(pool, tmp_path, lora):
    config = chat_job(tmp_path, tiny_lm("llama", tie_word_embeddings=True), 2, micro_batch_tokens=48)
    config["model"]["lora"], runs = lora, {}
    for sharding in ["none", "optimizer", *["full"] * (torch.__version__ >= "2.13")]:
        config["distributed"]["sharding"] = sharding
        run = runs[sharding] = pool.train(config, tmp_path / sharding)
        (started,) = run.events("started")
        assert started["sharding"] == sharding and "joined samples" in started["workers"][0]["fast_path"]
        assert_weights(run.weights(), runs["none"].weights())
        assert run.metrics == pytest.approx(runs["none"].metrics, rel=1e-4)


def test_a_gradient_that_arrives_in_parts_is_summed_whole(pool, tmp_path):
    run = train(
        pool,
        job(model=toy("Reentrant"), distributed={"bucket_cap_mb": 2**-18}),
        tmp_path / "run",
        "optimizer",
        toys.Reentrant,
    )
    model = seeded(toys.Reentrant)
    plain_loop(model, toys.points())
    assert_weights(run.weights(), model)


def test_running_out_of_memory_amid_a_step_shrinks_the_passes(pool, tmp_path):
    config = job(model=toy("Cramped", room=3, after=6), train={"epochs": 3})
    run = train(pool, config, tmp_path / "run", "optimizer-each-pass", lambda: toys.Cramped(room=50))
    model = seeded(toys.Cramped, room=50)
    plain_loop(model, toys.points(), in_order(epochs=3))
    assert run.notes("out-of-memory")
    assert_weights(run.weights(), model)


@needs_fsdp
def test_full_sharding_stops_when_workers_run_different_blocks(pool, tmp_path):
    config = stack_job(model={"target": "tests.support.sharded:Stack", "args": {"skips": True}})
    with pytest.raises(MptError, match=r"must run the same blocks.*was at blocks\.1.*sharding=optimizer"):
        train(pool, config, tmp_path / "run", "full")


@pytest.mark.parametrize("arrangement", arrangements("optimizer", "full"))
def test_a_model_that_writes_to_its_weights_is_refused(pool, tmp_path, arrangement):
    config = job(model=toy("renormed"), data={"train": toy("sentences")})
    with pytest.raises(InputError, match=r"writes to 0\.weight.*sharding=none"):
        train(pool, config, tmp_path / "run", arrangement, toys.renormed)


def awkward_job(way):
    return job(
        model={"target": "tests.support.sharded:Awkward", "args": {"way": way}},
        data={"train": toy("sentences")},
    )


@needs_fsdp
@pytest.mark.parametrize(
    ("way", "said"),
    [("appends", "blocks.0 would write to a copy"), ("attribute", "it returns"), ("penalty", "only inside")],
)
def test_full_sharding_refuses_what_a_block_passes_on_out_of_its_sight(pool, tmp_path, way, said):
    with pytest.raises(MptError, match=f"{said}.*sharding=optimizer"):
        train(pool, awkward_job(way), tmp_path / "run", "full", lambda: Awkward(way))


@needs_fsdp
def test_a_block_may_write_to_a_list_that_it_returns(pool, tmp_path):
    run = train(pool, awkward_job("returns"), tmp_path / "run", "full", lambda: Awkward("returns"))
    model = seeded(Awkward, way="returns")
    plain_loop(model, toys.sentences())
    assert_weights(run.weights(), model)


@pytest.mark.parametrize("sharding", arrangements("none", "optimizer", "full"))
def test_a_resume_does_not_round_the_masters_of_a_model_that_is_stored_in_half(pool, tmp_path, sharding):
    config = chat_job(tmp_path, tiny_lm("llama", tie_word_embeddings=True).bfloat16(), 2)
    config["distributed"]["workers"] = CAPPED
    config["optimizer"] = {"name": "adamw", "lr": 2e-5}
    config["distributed"]["sharding"] = sharding
    straight = pool.train(config, tmp_path / "straight")
    pool.train(config, tmp_path / "resumed", stop_after=2)
    assert_weights(pool.train(config, tmp_path / "resumed", resume=True).weights(), straight.weights(), 0)


def test_a_resume_under_a_cap_keeps_the_weights_that_are_sent_over_a_mapped_file(pool, tmp_path):
    model = tiny_lm("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    config = chat_job(tmp_path, model, CAPPED)
    config["distributed"] |= {"sharding": "none", "shared_memory": False}
    config["log"] = {"answers": 0}
    straight = pool.train(config, tmp_path / "straight").weights()
    pool.train(config, tmp_path / "stopped", stop_after=2)
    for attempt in range(4):  # the weights were lost in a race
        folder = shutil.copytree(tmp_path / "stopped", tmp_path / str(attempt))
        assert_weights(pool.train(config, folder, resume=True).weights(), straight, 0)


@pytest.mark.parametrize("sharding", arrangements("none", "optimizer", "full"))
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["in-full", "lora"])
def test_a_cap_changes_nothing_in_a_model_that_is_stored_in_half(pool, tmp_path, sharding, lora):
    config = chat_job(tmp_path, tiny_lm("gemma2", hidden_size=24).bfloat16(), 2)
    config["model"]["lora"] = lora
    free = pool.train(config, tmp_path / "free")
    config["distributed"] |= {"sharding": sharding, "workers": CAPPED}
    capped = pool.train(config, tmp_path / "capped")
    assert_weights(capped.weights(), free.weights())
    assert len(capped.events("answered")) == (0 if sharding == "full" else 2)
    assert len(capped.notes("no-answers")) == (sharding == "full")


@pytest.mark.parametrize("sharding", arrangements("full"))
def test_a_run_that_is_sharded_from_a_resume_on_says_why_it_has_no_last_answers(pool, tmp_path, sharding):
    config = chat_job(tmp_path, tiny_lm("llama"), 2)
    pool.train(config, tmp_path / "run", stop_after=1)
    config["distributed"]["sharding"] = sharding
    run = pool.train(config, tmp_path / "run", resume=True)
    assert [event["step"] for event in run.events("answered")] == [0]
    assert len(run.notes("no-answers")) == 1


@pytest.mark.parametrize("arrangement", arrangements("optimizer", "full"))
def test_an_average_that_is_added_at_a_resume_starts_from_the_resumed_weights(pool, tmp_path, arrangement):
    averages = []
    for name in ("none", arrangement):
        train(pool, stack_job(ema=None), tmp_path / name, name, stop_after=3)
        run = train(pool, stack_job(ema={"decay": 0.99}), tmp_path / name, name, resume=True)
        averages.append(load_file(run.folder / "ema.safetensors"))
    assert_weights(*averages)


@needs_fsdp
def test_full_sharding_saves_the_frozen_weights_that_the_job_changes(pool, tmp_path):
    config = stack_job(
        model={"target": "tests.support.sharded:Taught"},
        step="tests.support.sharded:teaching_step",
        data={"val": None},
        train={"steps": 2, "epochs": None},
        distributed={"workers": 2},
    )
    plain, full = (train(pool, config, tmp_path / each, each, Taught).weights() for each in ("none", "full"))
    assert plain["average"].abs().sum() > 1
    for name in ("average", "teachers.0.mix.weight"):
        torch.testing.assert_close(full[name], plain[name])

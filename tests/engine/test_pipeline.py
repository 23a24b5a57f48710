"""Pipeline stages give a plain loop's result, and their checkpoints resume under any other arrangement."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from mpt.errors import InputError, MptError
from mpt.models.stages import Cut, Stage
from mpt.training.setup.host_model import _recompute_other_stages
from mpt.worker.retry import RetryNeeded
from tests.devices.test_cuda_jobs import AMPERE, TURING, train_on_own_card
from tests.engine.test_sharding import samples, stack_job
from tests.fastpath import test_training as chats
from tests.support import staged, tiny_hf, toys
from tests.support.oracle import assert_weights, in_order, loss_of, plain_loop, seeded
from tests.support.pool import Finished
from tests.support.sharded import plan
from tests.support.staged import Chain, lm_job, stages
from tests.support.tiny_lms import tiny_lm

LORA = {"rank": 2, "alpha": 8, "targets": ["all-linear"]}


def chain_job(name="Chain", workers=3, args=None, **sections):
    model = {"target": f"tests.support.staged:{name}", "args": args or {}}
    return stack_job({"model": model, "distributed": {"workers": workers}}, **sections)


def plainly_trained(kind=Chain, **args):
    """The model after a plain loop, and its moving average."""
    model = seeded(kind, **args)
    average = copy.deepcopy(model)

    def follow():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)

    plain_loop(
        model,
        samples(),
        in_order(26),
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-3),
        before_step=lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        after_step=follow,
    )
    return model, average


@pytest.mark.parametrize(
    ("name", "blocks", "most"),
    [
        ("Chain", (1, 1, 1), 2),
        ("Chain", (2, 1), None),
        ("FunctionalHead", (1, 2), 5),
        ("Conditioned", (1, 2), 5),
    ],
)
def test_stages_give_a_plain_loops_weights_average_and_validation(pool, tmp_path, name, blocks, most):
    workers = [{"device": "cpu", "slowdown": 1 + rank} for rank in range(len(blocks))]
    given = stages(*blocks, micro_batch_size=most)
    run = pool.train(chain_job(name, workers), tmp_path / "run", plan=given)
    oracle = plainly_trained(getattr(staged, name))
    for model, file, metric in zip(oracle, ("model", "ema"), ("val_loss", "val_ema_loss"), strict=True):
        assert_weights(load_file(run.folder / f"{file}.safetensors"), model)
        expected = loss_of(model, toys.sentences(7), list(range(7))).item()
        assert run.metrics[metric] == pytest.approx(expected, abs=1e-5)
    assert [worker["blocks"] for worker in run.events("started")[0]["workers"]] == list(blocks)
    assert run.progress["samples"] == 52


def test_a_checkpoint_resumes_under_other_cuts_and_arrangements(pool, tmp_path):
    legs = [
        stages(1, 1, 1),
        plan(Chain(), "optimizer", 2),
        stages(1, 2),
        plan(Chain(), "none", 1),
        stages(2, 1),
    ]
    for number, given in enumerate(legs):
        config = chain_job(workers=len(given.workers), data={"val": None})
        stop = None if given is legs[-1] else 1
        run = pool.train(config, tmp_path / "run", plan=given, resume=number > 0, stop_after=stop)
    assert [event["step"] for event in run.events("started")] == [0, 1, 2, 3, 4]
    for file, model in zip(("model", "ema"), plainly_trained(), strict=True):
        assert_weights(load_file(run.folder / f"{file}.safetensors"), model)


def test_each_stages_buffers_are_saved(pool, tmp_path):
    run = pool.train(chain_job("Counting"), tmp_path / "run", plan=stages(1, 1, 1, micro_batch_size=4))
    assert [run.weights()[f"blocks.{number}.seen"] for number in range(3)] == [52] * 3


@pytest.mark.parametrize("reverse", [False, True])
def test_a_buffer_outside_the_blocks_comes_from_the_stage_that_updates_it(pool, tmp_path, reverse):
    alone = pool.train(chain_job("Normalized", 1), tmp_path / "alone")
    run = pool.train(chain_job("Normalized"), tmp_path / "run", plan=stages(1, 1, 1, reverse=reverse))
    assert_weights(run.weights(), alone.weights())
    assert run.metrics == pytest.approx(alone.metrics, abs=1e-5)


def test_a_mixtures_balancing_loss_is_refused_however_small(pool, tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    settings |= {"output_router_logits": True, "router_aux_loss_coef": 1e-6}
    config = lm_job(tmp_path, "qwen3_moe", settings=settings)
    config["distributed"] = {"workers": 2, "sharding": "pipeline"}
    with pytest.raises(InputError, match="load-balancing"):
        pool.train(config, tmp_path / "run", plan=stages(2, 1))


def test_the_first_stage_refuses_to_run_a_module_whose_weights_it_lacks():
    model, tokens = Chain(), torch.ones(2, 3, dtype=torch.long)
    Stage(model, Cut(None, "blocks.1", {}, ["blocks.1", "blocks.2", "embed"]), torch.device("cpu"))
    with pytest.raises(MptError, match="calls embed"):
        model(tokens)


@pytest.mark.parametrize("failing_rank", [0, 1, 2])
def test_a_stage_that_fails_on_the_sample_answers_costs_only_those(pool, tmp_path, failing_rank):
    config = lm_job(tmp_path, "llama", log={"answers": 1})
    alone = pool.train(config | {"log": {"answers": 0}}, tmp_path / "alone")
    job = pool.job(config | {"distributed": {"workers": 3}}, tmp_path / "run", plan=stages(1, 1, 1))
    run = Finished(job.run_dir, pool.call(3, staged.train_with_answers_failing, job, failing_rank)[0])
    assert run.notes("no-answers")
    assert_weights(run.weights(), alone.weights())


@pytest.mark.parametrize(
    ("architecture", "settings", "blocks"),
    [
        ("llama", {"tie_word_embeddings": True}, (1, 1, 1)),
        ("qwen3", {}, (2, 1)),
        ("gemma2", {"sliding_window": 6}, (1, 2)),
        ("gpt2", {}, (1, 1, 1)),
        ("bloom", {}, (2, 1)),
        ("gpt_neox", {}, (1, 2)),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, (1, 1, 1)),
        ("mamba", {}, (2, 1)),
        ("phi3", {}, (1, 2)),
    ],
)
def test_language_models_follow_a_plain_loop(pool, tmp_path, architecture, settings, blocks):
    model = tiny_lm(architecture, num_hidden_layers=3, **settings)
    config = chats.job(tmp_path, model, workers=len(blocks))
    run = pool.train(config, tmp_path / "run", plan=stages(*blocks, micro_batch_tokens=48))
    assert run.series("loss") == pytest.approx(chats.plain_losses(model), abs=1e-5)
    assert_weights(run.weights(), model)
    expected = model(**chats.padded(chats.samples(1, 7)), use_cache=False).loss.item()
    assert run.metrics["val_loss"] == pytest.approx(expected, abs=1e-5)


PAIRS = [
    {"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"}
    for prompt, good, bad in zip(*(tiny_hf.sentences(23, seed) for seed in range(3)), strict=True)
]
QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}


@pytest.mark.parametrize(
    ("model", "records", "settings"),
    [
        ({"lora": LORA}, None, {"tie_word_embeddings": True}),
        ({"lora": LORA, "quantize": "nf4"}, None, QUANTIZABLE),
        ({"lora": LORA}, PAIRS, {}),
        ({}, PAIRS, {}),
    ],
    ids=["lora", "qlora", "dpo-lora", "dpo"],
)
def test_adapters_and_dpo_give_one_workers_weights_metrics_and_answers(
    pool, tmp_path, model, records, settings
):
    config = lm_job(tmp_path, "llama", model, records, settings, log={"answers": 1})
    alone = pool.train(config, tmp_path / "alone")
    config["distributed"] = {"workers": 2}
    run = pool.train(
        config,
        tmp_path / "run",
        plan=stages(2, 1, reverse=records is None, micro_batch_tokens=40, gradient_checkpointing=True),
    )
    assert_weights(run.weights(), alone.weights())
    assert run.metrics == pytest.approx(alone.metrics, rel=1e-4, abs=1e-5)
    answers = [[event["answers"] for event in each.events("answered")] for each in (run, alone)]
    assert answers[0] == answers[1] and len(answers[0]) == 2


@pytest.mark.parametrize("precisions", [("bf16", "fp16"), ("fp16", "bf16")])
def test_stages_of_unlike_precision_stay_as_close_as_one_worker_does(pool, tmp_path, precisions):
    def losses(run):
        return torch.tensor([loss or 0.0 for loss in run.series("loss")])

    def error(workers, given=None):
        config = chain_job(workers=[{"device": "cpu", "precision": each} for each in workers])
        config["precision"] |= {"scaler": {"initial_scale": 1024}}
        run = pool.train(config, tmp_path / "-".join(workers), plan=given)
        assert run.progress["skipped_steps"] == 0
        return abs(losses(run) - exact).mean()

    exact = losses(pool.train(chain_job(workers=1), tmp_path / "fp32"))
    assert 0 < error(precisions, stages(1, 2, micro_batch_size=4)) <= 2 * error(["bf16"])


def test_a_value_past_fp16s_range_reaches_an_fp16_stage_whole(pool, tmp_path):
    workers = [{"device": "cpu", "precision": each} for each in ("bf16", "fp16")]
    config = chain_job(workers=workers, args={"loud": 1e6}, precision={"fp32_modules": ["*.rare"]})
    config["precision"] |= {"scaler": {"initial_scale": 1024}}
    assert pool.train(config, tmp_path / "run", plan=stages(1, 2)).progress["skipped_steps"] == 0


def test_an_overflow_is_traced_on_the_stage_that_made_it(pool, tmp_path):
    config = chain_job("OverflowsLate", precision={"mode": "fp16", "max_skipped_steps": 3})
    run = pool.train(config, tmp_path / "run", plan=stages(1, 1, 1, micro_batch_size=4))
    [note] = run.notes("forward-overflow")
    assert (run.outcome.reason, note["rank"]) == ("diverged", 1) and "blocks.1.mix" in note["message"]


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"model": {"target": "tests.support.sharded:Awkward", "args": {"way": "appends"}}}, "whole model"),
        ({"model": {"target": "tests.support.sharded:Awkward", "args": {"way": "penalty"}}}, "whole model"),
        ({"step": "tests.support.staged:calls_twice"}, "more than once"),
    ],
)
def test_a_job_whose_blocks_are_no_chain_is_refused(pool, tmp_path, sections, reason):
    config = chain_job(workers=2, **sections)
    with pytest.raises(RetryNeeded, match=reason):
        pool.train(config, tmp_path / "chosen", plan=stages(1, 2))
    config["distributed"] |= {"sharding": "pipeline"}
    with pytest.raises(InputError, match=reason):
        pool.train(config, tmp_path / "named", plan=stages(1, 2))


def test_stages_on_gpus_give_a_cpus_weights_and_answers(pool, tmp_path):
    config = lm_job(tmp_path, "llama", {"lora": LORA}, log={"answers": 1})
    alone = pool.train(config, tmp_path / "alone")
    config["distributed"] = {"workers": ["cuda:0", "cuda:1"]}
    job = pool.job(config, tmp_path / "run", plan=stages(2, 1, micro_batch_tokens=40))
    run = Finished(job.run_dir, pool.call(2, train_on_own_card, job, [AMPERE, TURING])[0])
    assert_weights(run.weights(), alone.weights())
    assert len(run.events("answered")) == 2


def test_a_stage_recomputes_only_the_blocks_that_its_trial_passes_borrow():
    model = Chain()
    _recompute_other_stages(model, range(1, 2))
    runs = []
    for number, block in enumerate(model.blocks):
        block.norm.register_forward_pre_hook(lambda *_, number=number: runs.append(number))
    model(torch.ones(2, 3, dtype=torch.long)).sum().backward()
    assert runs == [0, 1, 2, 2, 0]

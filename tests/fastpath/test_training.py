"""Whole runs on the fast path and its fallbacks, against a plain loop over padded batches."""

import json
import math
import random

import pytest
import torch

from mpt import cache
from tests.support import tiny_hf
from tests.support.oracle import SGD, sgd
from tests.support.pool import train_on_rank
from tests.support.tiny_lms import VOCABULARY, tiny_lm

transformers = pytest.importorskip("transformers")

STEPS, BATCH = 4, 8


def samples(seed=0, count=STEPS * BATCH):
    """Tokenized chats, most of them short and a few long, that all begin alike."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        tokens = [1, 2, 3, 4, *draw.choices(range(VOCABULARY), k=draw.choice([4, 6, 9, 12, 40]))]
        made.append({"input_ids": tokens, "labels": [-100] * 6 + tokens[6:]})
    return made


def padded(chosen):
    def column(name, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each[name]) for each in chosen], True, fill)

    tokens = column("input_ids", -1)
    return {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": (tokens >= 0).long(),
        "labels": column("labels", -100),
    }


def job(folder, model, workers=1, **train):
    tiny_hf.save_gpt(folder / "model")  # for its tokenizer
    model.save_pretrained(folder / "model")
    data = {"target": f"{__name__}:samples"}
    return {
        "model": {"hf": str(folder / "model")},
        "data": {"train": data, "val": data | {"args": {"seed": 1, "count": 7}}, "shuffle": False},
        "optimizer": SGD,
        "train": {"steps": STEPS, "batch_size": BATCH, **train},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": workers, "policy": "ddp"},
    }


def plain_losses(model):
    optimizer, losses = sgd(model.parameters()), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(**padded(samples()[step * BATCH :][:BATCH]), use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("architecture", "settings", "said"),
    [("llama", {}, None), ("bloom", {}, "padded groups"), ("granite", {"logits_scaling": 2.0}, "own head")],
)
def test_a_run_and_its_validation_follow_the_padded_model(pool, tmp_path, architecture, settings, said):
    model = tiny_lm(architecture, **settings)
    run = pool.train(job(tmp_path, model, workers=2, micro_batch_tokens=48), tmp_path / "run")
    assert run.series("loss") == pytest.approx(plain_losses(model), abs=1e-5)
    assert [said in note["message"] for note in run.notes("fast-path-fallback")] == [True] * bool(said)
    batch = padded(samples(1, 7))
    output, targets = model(**batch, use_cache=False), batch["labels"][:, 1:]
    accuracy = (output.logits[:, :-1].argmax(-1) == targets).sum() / (targets != -100).sum()
    expected = {"val_loss": output.loss.item(), "val_accuracy": accuracy.item()}
    assert run.metrics == pytest.approx(
        expected | {"val_perplexity": math.exp(expected["val_loss"])}, rel=1e-4
    )


def test_the_experts_load_balancing_loss_is_trained_when_the_config_asks(pool, tmp_path):
    model = tiny_lm("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
    run = pool.train(job(tmp_path, model), tmp_path / "run")
    assert run.series("loss") == pytest.approx(plain_losses(model), abs=1e-5)


def test_the_fast_path_can_be_switched_off(pool, tmp_path):
    model = tiny_lm("llama")
    run = pool.train(job(tmp_path, model, fast_path=False, micro_batch_tokens=None), tmp_path / "run")
    assert run.series("loss") == pytest.approx(plain_losses(model), abs=1e-5)
    (worker,) = run.events("started")[0]["workers"]
    assert (worker["fast_path"], worker["micro_batch_tokens"]) == ([], None)


@pytest.mark.parametrize("workers", [1, 2])
def test_packed_records_are_kept_apart_on_request(pool, tmp_path, workers):
    folder, texts = tiny_hf.save_gpt(tmp_path / "model"), tiny_hf.sentences(5)
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.GPT2LMHeadModel, transformers.AutoTokenizer)
    )
    tokens = [tokenizer(text + tokenizer.eos_token).input_ids for text in texts]
    # The first window ends two tokens into the fourth record, whose rest begins the second.
    length = sum(map(len, tokens[:3])) + 2
    pieces = [*tokens[:3], tokens[3][:2], tokens[3][2:], *tokens[4:]]
    assert sum(map(len, tokens)) <= 2 * length
    expected = model(**padded([{"input_ids": piece, "labels": piece} for piece in pieces])).loss.item()
    source = tiny_hf.write_records(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    losses = {}
    for pack in ("apart", True):
        config = {
            "model": {"hf": folder},
            "data": {"train": source | {"pack": pack}, "max_length": length},
            "train": {"steps": 1, "batch_size": 2},
            "optimizer": SGD,
            "precision": {"mode": "fp32"},
            "distributed": {"workers": workers},
        }
        (losses[pack],) = pool.train(config, tmp_path / str(pack)).series("loss")
    assert losses["apart"] == pytest.approx(expected, abs=1e-5)
    assert losses[True] != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("architecture", "warnings"), [("llama", 0), ("bloom", 1)])
def test_records_that_are_kept_apart_by_padding_are_warned_of(pool, tmp_path, architecture, warnings):
    config = job(tmp_path, tiny_lm(architecture, vocab_size=512), steps=1)
    source = tiny_hf.write_records(tmp_path / "texts.jsonl", [{"text": t} for t in tiny_hf.sentences(20)])
    config["data"] = {"train": source | {"pack": "apart"}, "max_length": 32}
    assert len(pool.train(config, tmp_path / "run").notes("padded-records")) == warnings


def one_long_sample():
    return [{"input_ids": list(range(length))} for length in [70, *[10] * 7]]


def test_equal_workers_get_equal_work_and_not_equal_numbers_of_samples(pool, tmp_path):
    config = job(tmp_path, tiny_lm("llama"), workers=2, steps=1)
    config["data"] = {"train": {"target": f"{__name__}:one_long_sample"}}
    workers = pool.train(config, tmp_path / "run").progress["workers"]
    assert sorted(worker["samples"] for worker in workers) == [1, 7]


def long_samples():
    return [{"input_ids": [1 + (row + n) % 90 for n in range(60)]} for row in range(40)]


def test_a_pass_size_is_learnt_from_real_steps_and_a_resumed_run_keeps_its_own(pool, tmp_path):
    def tokens(run):
        return run.events("started")[-1]["workers"][0]["micro_batch_tokens"]

    config = job(tmp_path, tiny_lm("llama"), batch_size=40, steps=8)
    config["data"] = {"train": {"target": f"{__name__}:long_samples"}, "loader_workers": 0}
    before = set(cache.cache_dir("pass-tokens").glob("*"))
    assert tokens(pool.train(config, tmp_path / "first", stop_after=7)) == 1024
    (remembered,) = set(cache.cache_dir("pass-tokens").glob("*")) - before
    learnt = json.loads(remembered.read_text())
    remembered.write_text("77")
    assert tokens(pool.train(config, tmp_path / "second", stop_after=1)) == 77
    assert tokens(pool.train(config, tmp_path / "first", resume=True)) == learnt


def padding_in_passes(group, given):
    """For `Pool.call`: each training pass's tokens with their padding, and without."""
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            seen.append((inputs[0].numel(), int((inputs[0] != module.padding_idx).sum())))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train_on_rank(group, given)
    return seen


def test_a_classifier_gets_groups_of_like_length(pool, tmp_path):
    texts = [" ".join(tiny_hf.sentences(5)) if row % 4 == 0 else "a" for row in range(8)]
    records = [{"text": text, "label": row % 2} for row, text in enumerate(texts)]
    config = job(tmp_path, tiny_lm("llama"), steps=1, micro_batch_tokens=200)
    config["model"] = {"hf": tiny_hf.save_distilbert(tmp_path / "bert")}
    config["data"] = {"train": tiny_hf.write_records(tmp_path / "texts.jsonl", records)}
    (passes,) = pool.call(1, padding_in_passes, pool.job(config, tmp_path / "run"))
    assert len(set(passes)) > 1 and all(padded == real for padded, real in passes)

"""New tokens, and further arguments for peft, against peft and transformers themselves."""

import math

import pytest
import torch
from safetensors.torch import load_file

from mpt.errors import InputError
from mpt.fastpath.path import FastPath, Optimization
from mpt.models.quantize import quantize_layers, round_layers
from tests.support.building import data_of, everything_of, whole
from tests.support.families import model_class, save_family
from tests.support.fine_tunes import export
from tests.support.staged import lm_job, stages
from tests.support.tiny_hf import sentences, write_records
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

NEW = ["<tool>", "</tool>"]
RECORDS = [{"prompt": f"<tool>{text[:9]}", "completion": f"{text[:5]}</tool>"} for text in sentences(23)]
ENDS_WITH_PAD = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<pad>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def built(tmp_path):
    def build(records=RECORDS, data=None, **model):
        return everything_of(write_records(tmp_path / "records.jsonl", records), model=model, data=data)

    return build


def rows_of(model):
    return {n: p for n, p in model.named_parameters() if p.requires_grad and "lora_" not in n}


def assert_fast_is_plain(model, batch, wanted=None):
    wanted = wanted or gradients_of(model, own_loss(model, batch))
    path = FastPath(model)
    path.use(path.candidates())
    assert Optimization.CHUNKED_HEAD in path.optimizations
    found = gradients_of(model, path.token_losses(batch).losses.mean())
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)


def val_loss(model, config):
    source = data_of(config["data"]["val"], model=config["model"]).train
    return own_loss(model.eval(), whole(source)).item()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_new_rows_start_from_their_pieces_and_train_alone_as_in_peft(tmp_path, built, family):
    base, extra = save_family(family, tmp_path / "base"), [f"<{n}>" for n in range(5)]
    data, made, _ = built(hf=base, lora={}, new_tokens=[*extra, *NEW])
    model, batch = made.module.eval(), whole(data.train)
    assert data.pretrained.tokenizer.encode("".join(NEW)) == [264, 265]
    assert set(NEW) <= set(data.pretrained.tokenizer.all_special_tokens)
    assert [tuple(p.shape) for p in rows_of(model).values()] == [(7, 64)] * (1 + (family == "llama"))
    old, pieces = model_class(family).from_pretrained(base), transformers.AutoTokenizer.from_pretrained(base)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, now = getattr(old, table)().weight, getattr(model, table)().weight
        assert torch.equal(now[:259], before[:259])
        torch.testing.assert_close(now[265], before[pieces.encode(NEW[1])].mean(0), atol=1e-3, rtol=0)
    for rows in rows_of(model).values():
        rows.data += torch.randn_like(rows) / 10
    ours = gradients_of(model, own_loss(model, batch))
    assert_fast_is_plain(model, batch, ours)
    for module in model.modules():
        vars(module).pop("forward", None)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours, gradients_of(model, own_loss(model, batch)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_stages_train_new_rows_as_one_worker_does_and_both_exports_load(pool, tmp_path, tied):
    settings = {"tie_word_embeddings": tied, "vocab_size": 301}
    config = lm_job(tmp_path, "llama", {"lora": {"rank": 2}, "new_tokens": NEW}, RECORDS, settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.add_tokens([f"<spare{n}>" for n in range(300 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "model")
    alone = pool.train(config, tmp_path / "alone")
    two = config | {"distributed": {"workers": 2}}
    pool.train(two, tmp_path / "run", plan=stages(2, 1), stop_after=2)
    run = pool.train(two, tmp_path / "run", plan=stages(1, 2), resume=True)
    torch.testing.assert_close(run.weights(), alone.weights(), atol=1e-5, rtol=0)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(export(run, tmp_path / "adapter"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", merge=True))
    assert (merged.config.vocab_size, merged.config.tie_word_embeddings) == (302, tied)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode("".join(NEW)) == [300, 301]
    assert all(len(t) < 300 for t in load_file(tmp_path / "adapter/adapter_model.safetensors").values())
    starts = [{"hf": str(tmp_path / "adapter")}]
    starts += [{"hf": config["model"]["hf"], "init_from": str(tmp_path / n)} for n in ("adapter", "run")]
    ours = [everything_of(config["data"]["val"], model=model)[1] for model in starts]
    for model in (adapter, merged, *(each.module for each in ours)):
        assert val_loss(model, config) == pytest.approx(run.metrics["val_loss"], abs=1e-5)

    more = everything_of(config["data"]["val"], model=starts[2] | {"new_tokens": ["<more>"]})[1]
    for name, rows in rows_of(more.module).items():
        assert len(rows) == 3 and torch.equal(rows[:2], run.weights()[name])
    assert not any(each.origin["base_changed"] or each.notes for each in (*ours, more))


def test_a_full_fine_tune_passes_its_tokens_on_to_dpo(pool, tmp_path):
    config = lm_job(tmp_path, "gpt2", {"new_tokens": NEW}, RECORDS, {"vocab_size": 300})
    run = pool.train(config, tmp_path / "run")
    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "out"))
    assert val_loss(merged, config) == pytest.approx(run.metrics["val_loss"], abs=1e-5)
    model = {"hf": config["model"]["hf"], "init_from": str(run.folder), "lora": {}}
    assert val_loss(everything_of(config["data"]["val"], model=model)[1].module, config) == pytest.approx(
        run.metrics["val_loss"], abs=1e-5
    )
    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "<no>"} for r in RECORDS]
    config |= {"model": model | {"new_tokens": ["<no>"]}}
    config["data"] = {"train": write_records(tmp_path / "pairs.jsonl", pairs)}
    assert pool.train(config, tmp_path / "dpo").series("loss")[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("lora", "trains"),
    [({}, True), ({"train_stop_token": False}, False), ({"targets": ["q_proj", "lm_head"]}, False)],
)
def test_a_stop_token_that_the_base_never_learnt_trains_unasked(llama, built, lora, trains):
    chat = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    model = built(chat, {"chat_template": ENDS_WITH_PAD}, hf=llama, lora=lora)[1].module
    assert [len(rows) for rows in rows_of(model).values()] == [1, 1] * trains
    assert bool(model.get_input_embeddings().weight[258].any()) == trains  # the padding's row was zero
    ends_with_eos = {"chat_template": ENDS_WITH_PAD.replace("<pad>", "<eos>")}
    assert not rows_of(built(chat, ends_with_eos, hf=llama, lora=lora)[1].module)


def test_a_token_that_the_base_has_learnt_keeps_its_rows(llama, built):
    model = built(hf=llama, lora={}, new_tokens=["<bos>"])[1].module
    before = model_class("llama").from_pretrained(llama)
    assert len(rows_of(model)) == 2
    assert torch.equal(model.get_output_embeddings().weight, before.lm_head.weight)


@pytest.mark.parametrize(("family", "label"), [("bart", {}), ("bert", {"label": "a"})])
def test_other_kinds_of_model_learn_new_tokens(tmp_path, built, family, label):
    records = [{"text": "<tool>", "label": name} for name in "ab"] if label else RECORDS
    extra = [f"<{n}>" for n in range(5)]
    base = save_family(family, tmp_path / "base")
    data, made, _ = built(records, hf=base, lora={}, new_tokens=[*extra, *NEW])
    found = gradients_of(made.module, made.module(**whole(data.train)).loss)
    (rows,) = [gradient for name, gradient in found.items() if "trainable_tokens" in name]
    assert rows[5].any()


@pytest.mark.parametrize(
    "args",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"layers_to_transform": [1], "exclude_modules": ["o_proj"]},
    ],
    ids=lambda args: next(iter(args)),
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_arguments_reach_peft_and_the_fast_path_stays_right(tmp_path, built, args):
    base = model_class("llama").from_pretrained(folder := save_family("llama", tmp_path), attention_bias=True)
    base.save_pretrained(folder)
    model = built(hf=folder, lora={"targets": ["all-linear"], "args": args})[1].module
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[f"{n}_proj" for n in "qkvo"], **args)
    settings.target_modules |= {"gate_proj", "up_proj", "down_proj"}
    theirs, batch = peft.get_peft_model(base, settings), chat_batch()
    for weight in (each for each in theirs.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight) / 20
    model.load_state_dict(theirs.state_dict())
    wanted = gradients_of(theirs, own_loss(theirs, batch))
    assert_fast_is_plain(model, batch, wanted)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_dora_on_a_quantized_base_computes_what_its_merge_does(llama, built, kind):
    pytest.importorskip("bitsandbytes")
    lora = {"targets": ["all-linear"], "args": {"use_dora": True, "init_lora_weights": False}}
    keys = {"hf": llama, "lora": lora, "quantize": kind}
    packed, plain = (built(**keys)[1].module.eval() for _ in range(2))
    quantize_layers(packed, torch.device("cpu"))
    round_layers(plain)
    batch = chat_batch()
    found = [gradients_of(model, own_loss(model, batch))["loss"].item() for model in (packed, plain)]
    assert found[0] == pytest.approx(found[1], abs=1e-4 if kind == "nf4" else 0.02)


def test_a_start_that_changes_the_base_is_kept_with_the_run(pool, tmp_path):
    config = lm_job(tmp_path, "llama", {"lora": {"rank": 2, "args": {"init_lora_weights": "pissa"}}})
    run = pool.train(config, tmp_path / "run")
    assert run.events("started")[0]["model_origin"]["base_changed"]
    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "out", merge=True))
    assert val_loss(merged, config) == pytest.approx(run.metrics["val_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"lora": {"args": {"use_rsloar": True}}}, 'no argument "use_rsloar". Did you mean "use_rslora"'),
        ({"lora": {"args": {"r": 4}}}, "set model.lora.rank"),
        ({"lora": {"args": {"alora_invocation_tokens": [1]}}}, "cannot be merged"),
        ({"lora": {"args": {"init_lora_weights": "eva"}}}, "a pass over the data"),
        ({"lora": {"targets": ["lm_head"]}, "new_tokens": NEW}, "beside the adapter on lm_head"),
    ],
)
def test_what_cannot_train_is_refused_with_the_way_on(llama, built, model, message):
    with pytest.raises(InputError, match=message):
        built(hf=llama, **model)

"""A mixture's experts in 4 or 8 bits, against the same model with rounded weights."""

import copy
import json

import pytest
import torch

from mpt.models import hf
from mpt.models.experts import rounded
from mpt.models.mapped import is_mapped
from mpt.models.quantize import (
    element_count,
    marked_layers,
    quantize_layers,
    quantized_for_now,
    round_layers,
)
from mpt.precision.modules import checkpoint_modules
from mpt.runs.migration import read_run_config
from mpt.tasks.build import build_data, build_model
from tests.models.test_round_trip import RECORDS
from tests.support.building import configure, data_of, everything_of, whole
from tests.support.families import EXPERTS, save_family
from tests.support.fine_tunes import export
from tests.support.staged import lm_job, streaming
from tests.support.tiny_hf import write_records
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss

transformers = pytest.importorskip("transformers")
bnb = pytest.importorskip("bitsandbytes")

SIZES = {"hidden_size": 64, "head_dim": 16, **EXPERTS}


def built(folder, family="qwen3-moe", **model):
    records = write_records(folder / "records.jsonl", RECORDS["causal-lm"])
    return everything_of(records, model={"hf": save_family(family, folder / "base"), **model})[1]


def marked_experts(model):
    return [name for name in marked_layers(model) if "experts" in name]


def test_stacked_weights_are_rounded_as_bitsandbytes_rounds_them(monkeypatch):
    monkeypatch.setattr("mpt.models.experts._SLICE", 128)
    weight = torch.randn(3, 7, 10, generator=torch.Generator().manual_seed(0))
    packed = bnb.functional.quantize_4bit(weight.view(1, -1), blocksize=64, quant_type="nf4")
    torch.testing.assert_close(rounded(weight, "nf4"), bnb.functional.dequantize_4bit(*packed).view(3, 7, 10))
    steps = weight.abs().amax(2, keepdim=True) / 127
    assert 0 < ((rounded(weight, "int8") - weight).abs() / steps).max() < 0.6


@pytest.mark.parametrize(
    ("family", "kind", "targets", "recomputes"),
    [
        ("qwen3-moe", "nf4", ["q_proj"], False),
        ("qwen3-moe", "int8", ["all-linear"], False),
        ("gpt-oss", "nf4", ["all-linear"], True),
    ],
)
def test_quantized_experts_give_the_gradients_of_their_rounded_values(
    tmp_path, family, kind, targets, recomputes
):
    lora = {"targets": targets, "args": {"init_lora_weights": False}}
    model = built(tmp_path, family, lora=lora, quantize=kind).module
    for name in marked_layers(model).keys() - marked_experts(model):
        del model.get_submodule(name).quantize_to
    assert len(marked_experts(model)) == 2
    plain, batch, count = copy.deepcopy(model), chat_batch(), sum(p.numel() for p in model.parameters())
    before = own_loss(model, batch)
    round_layers(plain)
    with quantized_for_now(model, torch.device("cpu")):
        assert own_loss(model, batch) != before
    assert own_loss(model, batch) == before
    quantize_layers(model, torch.device("cpu"))
    if recomputes:
        checkpoint_modules(model, True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        loss = own_loss(model, batch)
    assert not [shape for shape in kept if len(shape) == 3 and shape[0] == 4 and shape[1] >= 32]
    torch.testing.assert_close(gradients_of(model, loss), gradients_of(plain, own_loss(plain, batch)))
    assert sum(map(element_count, model.parameters())) == count
    assert not [name for name in model.state_dict() if name.endswith(("_proj", "_scales"))]
    with torch.autocast("cpu", torch.bfloat16):
        half = own_loss(model, batch)
    assert gradients_of(model, half)["loss"] == pytest.approx(loss.item(), rel=0.02)


def test_stages_streaming_a_resume_and_a_merge_agree(pool, tmp_path):
    model = {"lora": {"rank": 2, "targets": ["all-linear"]}, "quantize": "nf4"}
    config = lm_job(tmp_path, "qwen3_moe", model, settings=SIZES)
    alone = pool.train(config, tmp_path / "alone")
    assert alone.events("started")[0]["model_origin"]["quantized_experts"]
    capped = config | {"distributed": {"workers": [{"device": "cpu", "memory": "64GiB"}]}}
    pool.train(capped, tmp_path / "run", plan=streaming(3, 2, recomputes=False), stop_after=2)
    two = config | {"distributed": {"workers": 2, "sharding": "pipeline"}}  # which the planner must allow
    run = pool.train(two, tmp_path / "run", resume=True)
    torch.testing.assert_close(run.weights(), alone.weights(), atol=1e-5, rtol=0)

    merged = transformers.AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "out", merge=True))
    batch = whole(data_of(config["data"]["val"], model=config["model"]).train)
    assert own_loss(merged, batch).item() == pytest.approx(run.metrics["val_loss"], abs=1e-4)


def test_a_run_that_began_with_whole_experts_keeps_them_and_passes_that_on(pool, tmp_path):
    model = {"lora": {"rank": 2}, "quantize": "nf4", "quantize_experts": False}
    config = lm_job(tmp_path, "qwen3_moe", model, settings=SIZES)
    alone = pool.train(config, tmp_path / "alone")
    run = pool.train(config, tmp_path / "run", stop_after=2)
    origin, saved = run.folder / "pretrained/origin.json", run.folder / "config.yaml"
    later = ("quantized_experts", "token_rows", "new_tokens")
    origin.write_text(json.dumps({k: v for k, v in json.loads(origin.read_text()).items() if k not in later}))
    saved.write_text(saved.read_text().replace("  quantize_experts: false\n", "").replace("train_stop_", "#"))
    settings = read_run_config(saved).model
    assert (settings.quantize_experts, settings.lora.train_stop_token) == (False, False)
    torch.testing.assert_close(pool.train(config, run.folder, resume=True).weights(), alone.weights())
    start = {"hf": config["model"]["hf"], "init_from": str(run.folder)}
    module = everything_of(config["data"]["train"], model=start)[1].module
    assert marked_layers(module) and not marked_experts(module)


def test_experts_that_would_fill_the_host_are_stacked_into_files(tmp_path, monkeypatch):
    records, base = write_records(tmp_path / "a.jsonl", RECORDS["causal-lm"]), tmp_path / "base"
    config = configure(records, model={"hf": save_family("qwen3-moe", base), "lora": {}})
    data = build_data(config)
    held = build_model(config, data, as_stored=True).module.state_dict()
    little = hf.psutil.virtual_memory()._replace(available=1)
    monkeypatch.setattr(hf.psutil, "virtual_memory", lambda: little)
    mapped = build_model(config, data, as_stored=True).module.state_dict()
    torch.testing.assert_close(mapped, held, atol=0, rtol=0)
    assert {(is_mapped(held[n]), is_mapped(mapped[n])) for n in held if held[n].ndim == 3} == {(False, True)}

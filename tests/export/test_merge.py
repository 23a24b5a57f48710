"""A merge made one module at a time is the one that peft and transformers make of the whole model."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from mpt.errors import InputError
from mpt.models import shards
from mpt.models.merge import merge_lazily
from mpt.models.quantize import mark_layers, round_layers
from tests.support.families import model_class, save_family
from tests.support.tiny_hf import sentences, write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
CASES = {
    "dora": ("llama", ATTENTION | {"use_dora": True, "use_rslora": True}, None),
    "nf4": ("llama", ATTENTION | {"modules_to_save": ["norm"]}, "nf4"),
    "experts": ("qwen3-moe", ATTENTION | EXPERTS, None),
    "nf4-experts": ("qwen3-moe", ATTENTION | EXPERTS, "nf4"),
    "multimodal": ("gemma3", ATTENTION, None),
    "tied-rows": ("gpt2", {"trainable_token_indices": {"wte": [3, 260]}}, None),
    "tied-copy": ("gpt2", {"modules_to_save": ["lm_head"]}, None),
}


def tensors_in(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_shards_hold_what_peft_merges_and_transformers_saves(tmp_path, monkeypatch, case):
    family, settings, quantize = CASES[case]
    kind = model_class(family)
    kind.from_pretrained(save_family(family, tmp_path / "fp32")).bfloat16().save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), peft.LoraConfig(r=2, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + torch.randn(weight.shape) / 10
    if quantize:
        pytest.importorskip("bitsandbytes")
        mark_layers(model, quantize, (), (), experts=True)
    round_layers(whole := copy.deepcopy(model).float())
    whole.merge_and_unload().save_pretrained(tmp_path / "expected")

    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    shards.save_sharded(*merge_lazily(model), tmp_path / "out", torch.float32)
    written = tensors_in(tmp_path / "out")
    torch.testing.assert_close(written, tensors_in(tmp_path / "expected"), rtol=0, atol=0)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == written.keys() and len(set(index["weight_map"].values())) > 2
    loaded, expected = (kind.from_pretrained(tmp_path / name) for name in ("out", "expected"))
    assert loaded.config.tie_word_embeddings == expected.config.tie_word_embeddings
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_tensors_that_a_checkpoint_holds_as_one_are_joined_again(tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model = model_class("llama").from_pretrained(save_family("llama", tmp_path / "base"))
    model._weight_conversions = [
        WeightConverter("mlp.both", ["mlp.gate_proj", "mlp.up_proj"], [Chunk(dim=0)])
    ]
    model.save_pretrained(tmp_path / "expected")
    shards.save_sharded(*merge_lazily(model), tmp_path / "out", torch.float32)
    assert any("mlp.both" in name for name in tensors_in(tmp_path / "out"))
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))


def test_an_adapter_needs_no_base_and_a_failed_merge_leaves_nothing(tmp_path, train, mpt):
    base = tmp_path / "base"
    model = model_class("llama").from_pretrained(save_family("llama", base))
    model.lm_head.weight.data[-1, 0] = 1e5  # in the last tensor that is written
    model.save_pretrained(base)
    data = write_records(tmp_path / "a.jsonl", [{"text": text} for text in sentences(4)])
    run = train({"hf": str(base), "lora": {"rank": 2}}, {"train": data}, steps=1)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=r"lm_head\.weight.*65504"):
        mpt("export", run.folder, "merged", "--merge", "--dtype", "fp16")
    assert set(tmp_path.iterdir()) == before

    (base / "model.safetensors").unlink()
    (run.folder / "frozen.safetensors").unlink()  # as after training on a model from the hub
    mpt("export", run.folder, "adapter")
    trained = {name.replace(".default", ""): weight for name, weight in run.weights().items()}
    torch.testing.assert_close(tensors_in(tmp_path / "adapter"), trained)

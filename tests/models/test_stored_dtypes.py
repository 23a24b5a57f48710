"""A model that is loaded in the types of its files has their exact values, whatever config.json says."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.models.hf import load_base
from mpt.models.init_from import Start, start_from
from mpt.models.spec import CAUSAL_LM, Head, ModelSpec
from tests.support.tiny_lms import tiny_lm

transformers = pytest.importorskip("transformers")


def load(folder, **args):
    spec = ModelSpec("causal-lm", CAUSAL_LM, {}, None, None, None)
    return load_base(args, spec, Pretrained.find(str(folder), None, False), as_stored=True)


def store_in_half_except(folder, kept):
    file = folder / "model.safetensors"
    stored = {name: t if kept in name else t.bfloat16() for name, t in load_file(file).items()}
    save_file(stored, file, {"format": "pt"})
    return stored


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
@pytest.mark.parametrize(("stored", "named"), [(torch.float32, "bfloat16"), (torch.bfloat16, "float16")])
def test_the_files_type_wins_over_the_configs(tmp_path, stored, named, shard_size):
    model, config = tiny_lm("llama").to(stored), tmp_path / "config.json"
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": named}))
    torch.testing.assert_close(load(tmp_path).model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_few_fp32_tensors_among_half_ones_stay_exact(tmp_path):
    tiny_lm("llama").save_pretrained(tmp_path)
    stored, built = store_in_half_except(tmp_path, "k_proj"), load(tmp_path)
    torch.testing.assert_close(dict(built.model.state_dict()), stored, atol=0, rtol=0)
    assert not built.notes


def test_such_a_tensor_that_transformers_renames_stays_exact_too(tmp_path):
    tiny_lm("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    name = "model.layers.0.block_sparse_moe.experts.0.w2.weight"
    stored, base = store_in_half_except(tmp_path, name), load(tmp_path)
    assert base.model.model.layers[0].mlp.experts.down_proj[0].equal(stored[name])
    assert [note.code for note in base.notes] == ["loaded-in-fp32"]


def test_a_folder_that_has_only_a_config_is_told_from_a_broken_model(tmp_path):
    tiny_lm("llama").config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"only config\.json"):
        load(tmp_path)


def test_files_that_are_not_loaded_lend_no_values(tmp_path):
    tiny_lm("llama", initializer_range=0.5).save_pretrained(tmp_path)
    store_in_half_except(tmp_path, "k_proj")
    wanted = tiny_lm("llama")
    wanted.save_pretrained(tmp_path / "later")
    torch.testing.assert_close(load(tmp_path, subfolder="later").model.state_dict(), wanted.state_dict())


SEQ2SEQ = {"vocab_size": 96, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 1}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
SEQ2SEQ |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}


@pytest.mark.parametrize(
    ("make", "auto_class"),
    [
        (lambda: tiny_lm("gemma2", hidden_size=24), "AutoModelForCausalLM"),
        (lambda: tiny_lm("gptj", rotary_dim=4), "AutoModelForCausalLM"),
        (lambda: tiny_lm("llama"), "AutoModelForSequenceClassification"),
        (lambda: transformers.MarianMTModel(transformers.MarianConfig(**SEQ2SEQ)), "AutoModelForSeq2SeqLM"),
    ],
    ids=["scale", "table in a buffer", "new head", "table in a weight"],
)
def test_what_is_in_no_file_is_as_an_fp32_load_makes_it(tmp_path, make, auto_class):
    make().bfloat16().save_pretrained(tmp_path)
    spec, found = ModelSpec("any", Head(auto_class, None), {}, None, None, None), []
    for as_stored in (False, True):
        torch.manual_seed(0)
        pretrained = Pretrained.find(str(tmp_path), None, False)
        model = load_base({}, spec, pretrained, as_stored).model
        found.append({**dict(model.named_parameters()), **dict(model.named_buffers()), "next": torch.rand(1)})
    assert any(tensor.dtype == torch.bfloat16 for tensor in found[1].values())
    torch.testing.assert_close(*found, atol=0, rtol=0, check_dtype=False)


def test_weights_from_init_from_are_not_rounded_to_the_files_type(tmp_path):
    tiny_lm("llama").bfloat16().save_pretrained(tmp_path)
    exact, model = {"lm_head.weight": torch.rand(96, 16)}, load(tmp_path).model
    save_file(exact, tmp_path / "earlier.safetensors")
    start_from(model, Start("model.init_from", tmp_path / "earlier.safetensors"), None, as_stored=True)
    assert torch.equal(model.lm_head.weight, exact["lm_head.weight"])
    assert model.model.norm.weight.dtype == torch.bfloat16

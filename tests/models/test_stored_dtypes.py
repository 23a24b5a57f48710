"""A model that is loaded in the types of its files has their exact values, whatever config.json says."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpt.config import ModelConfig
from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.models.hf import load_hf
from mpt.models.spec import CAUSAL_LM, ModelSpec
from tests.support.tiny_lms import tiny_lm

transformers = pytest.importorskip("transformers")


def load(folder, **args):
    settings = ModelConfig(hf=str(folder), args=args)
    spec = ModelSpec("causal-lm", CAUSAL_LM, {}, None, None, None)
    return load_hf(settings, spec, Pretrained.find(str(folder), None, False), as_stored=True)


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
    torch.testing.assert_close(load(tmp_path).module.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_few_fp32_tensors_among_half_ones_stay_exact(tmp_path):
    tiny_lm("llama").save_pretrained(tmp_path)
    stored, built = store_in_half_except(tmp_path, "k_proj"), load(tmp_path)
    torch.testing.assert_close(dict(built.module.state_dict()), stored, atol=0, rtol=0)
    assert not built.notes


def test_such_a_tensor_that_transformers_renames_is_warned_of(tmp_path):
    tiny_lm("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    store_in_half_except(tmp_path, "layers.0.block_sparse_moe.experts.0.w2")
    assert [note.code for note in load(tmp_path).notes] == ["rounded-weights"]


def test_a_folder_that_has_only_a_config_is_told_from_a_broken_model(tmp_path):
    tiny_lm("llama").config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"only config\.json"):
        load(tmp_path)


def test_files_that_are_not_loaded_lend_no_values(tmp_path):
    tiny_lm("llama", initializer_range=0.5).save_pretrained(tmp_path)
    store_in_half_except(tmp_path, "k_proj")
    wanted = tiny_lm("llama")
    wanted.save_pretrained(tmp_path / "later")
    torch.testing.assert_close(load(tmp_path, subfolder="later").module.state_dict(), wanted.state_dict())


def test_a_constant_that_is_in_no_file_is_not_rounded_to_the_weights_type(tmp_path):
    tiny_lm("gemma2", hidden_size=24).bfloat16().save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert plain.model.embed_tokens.embed_scale != plain.model.embed_tokens.embed_scale.bfloat16()
    found = dict(load(tmp_path).module.named_buffers())
    torch.testing.assert_close(found, dict(plain.named_buffers()), atol=0, rtol=0)

"""Gradient checkpointing on transformers models, which make a KV cache unless told not to."""

import copy

import pytest
import torch
import transformers

from mpt.precision.modules import checkpoint_modules

IDS = torch.randint(1, 30, (2, 6), generator=torch.Generator().manual_seed(0))
LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(kind):
    torch.manual_seed(0)
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2)
        ), IDS
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config), IDS
    config = transformers.LlamaConfig(vocab_size=30, pad_token_id=0, **LLAMA)
    if kind == "llama classifier":
        return transformers.LlamaForSequenceClassification(config), torch.tensor([0, 1])
    return transformers.LlamaForCausalLM(config), IDS


def gradients(model, labels, **options):
    torch.manual_seed(1)
    model(input_ids=IDS, attention_mask=torch.ones_like(IDS), labels=labels, **options).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("kind", ["llama", "llama classifier", "gpt2", "t5"])
def test_the_gradients_are_the_plain_models_and_layers_are_recomputed(kind):
    plain, labels = build(kind)
    model, calls = copy.deepcopy(plain), []
    checkpoint_modules(model, True)
    norm = next(module for module in model.modules() if "Norm" in type(module).__name__)
    norm.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(model, labels), gradients(plain, labels))
    assert len(calls) == 2


def test_a_cache_that_is_asked_for_is_kept_with_a_warning_and_generation_is_unchanged():
    plain, labels = build("llama")
    model = copy.deepcopy(plain)
    checkpoint_modules(model, True)
    with pytest.warns(UserWarning, match="use_cache=False"):
        torch.testing.assert_close(gradients(model, labels, use_cache=True), gradients(plain, labels))
    with torch.no_grad():
        assert model(IDS).past_key_values.get_seq_length() == 6
    assert torch.equal(*(each.generate(IDS, max_new_tokens=4) for each in (model, plain)))

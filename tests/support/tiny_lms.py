"""Causal language models of any architecture, with a few thousand weights, and a batch for them."""

import warnings

import torch

VOCABULARY = 96


def tiny_lm(architecture, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
    if architecture != "mamba":
        sizes |= {"num_attention_heads": 4, "intermediate_size": 24}
    if architecture == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    elif architecture not in ("mamba", "bloom", "gpt_neox"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 4}
    attention = settings.pop("attn_implementation", None)
    tokens = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **sizes | tokens | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def with_lora(model, **settings):
    import peft

    usual = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **usual | settings))


def chat_batch(lengths=(11, 30, 9, 17)):
    """All samples begin with the same five tokens, and only what follows the seventh counts."""
    tokens = torch.randint(
        VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0)
    )
    tokens[:, :5], tokens[:, 5] = tokens[0, :5].clone(), torch.arange(len(lengths))
    places = torch.arange(max(lengths))
    real = places < torch.tensor(lengths)[:, None]
    labels = tokens.masked_fill(~real | (places < 7), -100)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return {"loss": loss.detach(), **found}

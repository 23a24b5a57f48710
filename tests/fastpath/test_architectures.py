"""The fast path against each model's own loss on a padded batch, with and without its fallbacks."""

import pytest
import torch

from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.layers import is_swiglu
from mpt.fastpath.path import FastPath
from mpt.fastpath.path import Optimization as Opt
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules, keep_fp32
from tests.support.tiny_lms import VOCABULARY, chat_batch, gradients_of, own_loss, tiny_lm, with_lora

pytest.importorskip("peft")

# What each architecture must refuse. A sliding window of 12 is longer than the check's own samples.
CASES = {
    "llama": ({}, set()),
    "mistral": ({"sliding_window": 12}, set()),
    "qwen2": ({}, set()),
    "qwen3": ({}, set()),
    "phi": ({}, set()),
    "olmo2": ({}, set()),
    "gpt2": ({}, set()),
    "gpt_neox": ({}, set()),
    "gemma2": ({"sliding_window": 12, "attn_implementation": "eager"}, {Opt.CHUNKED_HEAD}),
    "granite": ({"logits_scaling": 4.0}, {Opt.CHUNKED_HEAD}),
    "mixtral": ({"num_local_experts": 4}, set()),
    "bloom": ({}, {Opt.JOINED}),
    "mamba": ({"state_size": 4}, {Opt.JOINED}),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, {Opt.JOINED}),
}


def checked(model, **options):
    path = FastPath(model)
    return path, choose_optimizations(path, **options)


def assert_same(model, path, batch, expected):
    found = gradients_of(model, path.token_losses(batch).losses.mean())
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", CASES)
def test_loss_and_gradients_are_the_padded_models(architecture, lora):
    settings, refused = CASES[architecture]
    model, batch = tiny_lm(architecture, **settings), chat_batch()
    if lora:
        model = with_lora(model, target_modules=["in_proj"] if architecture == "mamba" else "all-linear")
    expected = gradients_of(model, own_loss(model, batch))
    path, failed = checked(model)
    assert failed.keys() == refused, failed
    assert_same(model, path, batch, expected)


def test_no_padding_is_computed_and_a_common_prefix_only_once():
    model, batch, seen = tiny_lm("llama"), chat_batch(), []
    path, _ = checked(model)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].shape))
    path.token_losses(batch)
    samples, tokens = len(batch["input_ids"]), int(batch["attention_mask"].sum())
    assert seen == [(1, tokens - samples - 5 * (samples - 1))]  # a last token predicts nothing


def test_the_model_still_gives_logits_and_generates():
    model, batch = with_lora(tiny_lm("llama")).eval(), chat_batch()
    del batch["labels"]

    def outputs():
        prompt = batch["input_ids"][:1, :6]
        return model(**batch).logits, model.generate(input_ids=prompt, max_new_tokens=3, do_sample=False)

    expected = outputs()
    checked(model)
    torch.testing.assert_close(outputs(), expected)


def test_a_second_path_on_the_same_model_gets_its_plain_results():
    model, batch = tiny_lm("llama"), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    checked(model)
    assert_same(model, FastPath(model), batch, expected)


def test_the_check_leaves_no_trace():
    model = with_lora(tiny_lm("llama"), init_lora_weights=True)
    before, random_state = {name: w.clone() for name, w in model.state_dict().items()}, torch.get_rng_state()
    checked(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training and all(weight.grad is None for weight in model.parameters())


def test_a_layer_that_only_looks_like_llamas_is_left_alone():
    model, batch = tiny_lm("llama"), chat_batch()
    usual = type(model.model.norm)

    class OffsetRMSNorm(usual):
        def forward(self, x):
            return usual.forward(self, x) + x

    model.model.norm.__class__ = OffsetRMSNorm
    expected = gradients_of(model, own_loss(model, batch))
    path, failed = checked(model)
    assert list(failed) == [Opt.NORM]
    assert_same(model, path, batch, expected)


@pytest.mark.parametrize("architecture", ["cohere", "ernie4_5", "helium"])
def test_a_rotation_of_the_models_own_is_kept_though_half_weights_would_hide_it(architecture):
    model = tiny_lm(architecture, initializer_range=0.02)
    model = with_lora(model.bfloat16(), target_modules=["up_proj"])
    assert checked(model)[1][Opt.ROTARY] == "the model has a formula of its own"


def test_a_norm_that_differs_by_little_is_kept_though_half_weights_would_hide_it():
    model = tiny_lm("llama").bfloat16()
    usual = type(model.model.norm)
    model.model.norm.__class__ = type(
        "ScaledRMSNorm", (usual,), {"forward": lambda *a: 0.99 * usual.forward(*a)}
    )
    assert list(checked(model)[1]) == [Opt.NORM]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("window", [1, 2, 7, 28, 29, 30])
def test_samples_of_any_length_under_a_sliding_window(window, attention):
    model, batch = tiny_lm("mistral", sliding_window=window, attn_implementation=attention), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    path, failed = checked(model)
    assert not failed
    assert_same(model, path, batch, expected)


def test_a_sliding_window_in_layers_of_two_precisions():
    model, batch = tiny_lm("mistral", sliding_window=12), chat_batch()
    expected = own_loss(model, batch).item()
    keep_fp32(model, ["*.layers.1"])
    path, _ = checked(model)
    with Precision("bf16", "cpu").forward():
        assert path.token_losses(batch).losses.mean().item() == pytest.approx(expected, rel=0.01)


def test_an_mlps_own_dropout_is_kept_though_the_check_cannot_see_it():
    model = tiny_lm("seed_oss", residual_dropout=1.0, attention_dropout=0.0)  # 1.0 makes the masks known
    batch = chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    assert_same(model, checked(model)[0], batch, expected)


def test_an_mlp_whose_formula_has_a_constant_is_not_replaced():
    plain = tiny_lm("llama").model.layers[0].mlp

    class Scaled(type(plain)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 1.0001)

    assert is_swiglu(plain)
    assert not is_swiglu(Scaled(plain.config))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: checkpoint_modules(model, True),
        lambda model: checkpoint_modules(model, ["*.mlp", "*.self_attn"]),
        lambda model: keep_fp32(model, ["*.lm_head", "*.up_proj"]),
        lambda model: model.gradient_checkpointing_enable(),
    ],
    ids=["blocks", "parts", "fp32", "transformers"],
)
def test_recomputed_and_fp32_modules(wrap):
    model, batch = with_lora(tiny_lm("llama")), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    wrap(model)
    head_is_wrapped = "forward" in vars(model.get_output_embeddings())
    path, failed = checked(model)
    assert list(failed) == [Opt.CHUNKED_HEAD] * head_is_wrapped
    assert_same(model, path, batch, expected)


def test_prefixes_are_not_shared_under_an_attention_that_mpt_does_not_wrap():
    model = tiny_lm("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert {Opt.JOINED, Opt.SHARED_PREFIXES} & set(FastPath(model).candidates()) == {Opt.JOINED}


def test_dbrx_keeps_its_load_balancing_coefficient_under_another_name():
    from transformers import DbrxConfig

    model = tiny_lm("llama")
    model.config = DbrxConfig(output_router_logits=True, ffn_config={"moe_loss_weight": 0.3})
    assert FastPath(model).auxiliary_coefficient == 0.3


def test_lora_dropout_draws_the_same_masks():
    model, batch = with_lora(tiny_lm("llama"), lora_dropout=0.3), chat_batch()
    torch.manual_seed(1)
    expected = gradients_of(model, own_loss(model, batch))
    path = FastPath(model)
    path.use([Opt.LINEAR, Opt.NORM, Opt.MLP])
    torch.manual_seed(1)
    assert_same(model, path, batch, expected)


def test_each_samples_log_probability_with_and_without_the_adapter():
    model, batch = with_lora(tiny_lm("llama")), chat_batch()

    def plain():
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        scores = logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(scores, batch["labels"][:, 1:], reduction="none").sum(1)

    weights = torch.tensor([0.1, -0.2, 0.0, 0.05])
    expected = gradients_of(model, plain() @ weights)
    with model.disable_adapter(), torch.no_grad():
        base = plain()
    path, _ = checked(model)
    found = gradients_of(model, path.token_losses(batch).per_sample() @ weights)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(path.token_losses(batch).per_sample(), base)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_weights_pass_and_a_leak_is_still_found(architecture, precision, monkeypatch):
    monkeypatch.setattr("mpt.fastpath.attention.CPU_FP32_TOKENS", 12)  # some samples on each side of it
    model, batch = with_lora(tiny_lm(architecture), target_modules=["in_proj", "up_proj"]), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    half = Precision(precision, "cpu")
    for weight in model.parameters():
        if not weight.requires_grad and weight.ndim > 1:
            weight.data = weight.data.to(half.dtype)
    path, failed = checked(model)
    assert failed.keys() == CASES[architecture][1], failed
    with half.forward():
        loss = path.token_losses(batch).losses.mean()
    with half.backward():
        found = gradients_of(model, loss)
    assert all((found[name] - value).norm() < 0.08 * value.norm() for name, value in expected.items())


@pytest.mark.parametrize("change", ["left padding", "other field", "own positions", "no labels"])
def test_batches_of_other_forms(change):
    model, batch = tiny_lm("gpt2"), chat_batch()
    if change == "left padding":
        batch = {name: value.flip(1) for name, value in batch.items()}
    elif change == "other field":
        batch["token_type_ids"] = batch["input_ids"] % 2
    elif change == "own positions":
        batch["position_ids"] = (torch.arange(batch["input_ids"].shape[1]) + 3).expand_as(batch["input_ids"])
    else:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = gradients_of(model, own_loss(model, batch))
    if change == "no labels":
        del batch["labels"]
    assert_same(model, checked(model)[0], batch, expected)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_records_packed_into_a_row_stay_apart(architecture):
    model, batch = tiny_lm(architecture), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    real = batch["attention_mask"].bool()
    positions = torch.arange(real.shape[1]).expand_as(real)
    row = {name: value[real][None] for name, value in (batch | {"position_ids": positions}).items()}
    assert_same(model, checked(model)[0], row, expected)


def test_a_batch_with_nothing_to_learn_and_one_with_an_unknown_label():
    model, batch = tiny_lm("llama"), chat_batch()
    path, _ = checked(model)
    nothing = path.token_losses(batch | {"labels": torch.full_like(batch["labels"], -100)}, predict=True)
    assert nothing.accuracy_counts().tolist() == [0, 0]
    assert not any(gradient.any() for gradient in gradients_of(model, nothing.losses.sum()).values())
    batch["labels"][0, 8] = VOCABULARY
    with pytest.raises(Exception, match=f"label {VOCABULARY}, but the model's vocabulary"):
        path.token_losses(batch)


def test_a_quantized_base_takes_the_whole_path(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    tiny_lm("llama", hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    model, batch = with_lora(base).train(), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    path, failed = checked(model)
    assert not failed
    found = gradients_of(model, path.token_losses(batch).losses.mean())
    assert all((found[name] - value).norm() < 1e-3 * value.norm() for name, value in expected.items())


@pytest.mark.long
def test_a_compiled_model_follows_rows_of_changing_shapes():
    model, batches = (
        with_lora(tiny_lm("llama")),
        [chat_batch(), chat_batch((20, 9)), chat_batch((12, 13, 25))],
    )
    expected = [gradients_of(model, own_loss(model, batch)) for batch in batches]
    path, _ = checked(model, compiled=True)
    model.compile(backend="aot_eager")
    for batch, gradients in zip(batches, expected, strict=True):
        assert_same(model, path, batch, gradients)

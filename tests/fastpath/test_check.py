"""What the start-up check costs, and what it catches in a deep model."""

import pytest
import torch

from mpt.fastpath import check, layers
from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.path import FastPath, Optimization
from tests.support.pretend_cuda import PretendGpu
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss, tiny_lm, with_lora

pytest.importorskip("peft")


def blocks_run(monkeypatch, model):
    """The check's failures, and the number of each block that it ran forward, and backward."""
    blocks, forward, backward = list(model.model.layers), [], []
    kind, own = type(blocks[0]), type(blocks[0]).forward

    def noting(block, *args, **kwargs):
        forward.append(number := blocks.index(block))
        (output := own(block, *args, **kwargs)).register_hook(lambda _: backward.append(number))
        return output

    monkeypatch.setattr(kind, "forward", noting)
    failed = choose_optimizations(FastPath(model))
    assert list(model.model.layers) == blocks and not any(block._forward_hooks for block in blocks)
    return failed, forward, backward


def test_a_deep_model_is_checked_in_two_passes_through_one_block_of_each_kind(monkeypatch):
    kinds = ["full_attention"] * 3 + ["sliding_attention"] * 5
    model = tiny_lm(
        "qwen2", num_hidden_layers=8, layer_types=kinds, use_sliding_window=True, sliding_window=4
    )
    assert blocks_run(monkeypatch, model) == ({}, [0, 3, 7] * 2, [7, 3, 0] * 2)


def test_a_block_with_a_hook_is_never_skipped(monkeypatch):
    model = tiny_lm("llama", num_hidden_layers=6)
    model.model.layers[2].mlp.register_forward_pre_hook(lambda *_: None)
    assert blocks_run(monkeypatch, model)[1] == [0, 2, 5] * 2


@pytest.mark.parametrize(
    ("architecture", "settings", "refused"),
    [
        ("lfm2", {"layer_types": ["full_attention"] * 3 + ["conv", "full_attention"]}, {Optimization.JOINED}),
        ("bloom", {}, {Optimization.JOINED}),
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True}, set()),
    ],
    ids=["one-leaking-block", "blocks-return-tuples", "load-balancing"],
)
def test_deep_models_of_other_forms(architecture, settings, refused):
    model, batch = tiny_lm(architecture, num_hidden_layers=5, **settings), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))["loss"]
    path = FastPath(model)
    assert choose_optimizations(path).keys() == refused
    found = path.token_losses(batch)
    auxiliary = 0 if found.auxiliary is None else path.auxiliary_coefficient * found.auxiliary
    torch.testing.assert_close(found.losses.mean() + auxiliary, expected)


def test_a_model_that_needs_all_its_blocks_is_checked_whole():
    model = tiny_lm("llama", num_hidden_layers=4)
    model.model.register_forward_pre_hook(lambda inner, _: [block.mlp for block in inner.layers] and None)
    assert not choose_optimizations(FastPath(model))


def test_in_a_half_type_an_error_is_judged_against_the_models_own_rounding(monkeypatch):
    monkeypatch.setattr(check, "HALF_TOLERANCE", 1e-3)  # which stands for a model that rounding moves more
    assert not choose_optimizations(FastPath(with_lora(tiny_lm("llama").bfloat16())))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1.01), (torch.bfloat16, 2.0)])
def test_a_wrong_gradient_is_found_on_a_gpu(monkeypatch, dtype, error):
    right = layers._SwiGlu.backward
    monkeypatch.setattr(layers._SwiGlu, "backward", lambda ctx, gradient: right(ctx, gradient * error))
    model = with_lora(tiny_lm("llama", num_hidden_layers=4).to(dtype))
    with PretendGpu().installed():
        assert list(choose_optimizations(FastPath(model.to("cuda:0")))) == [Optimization.MLP]

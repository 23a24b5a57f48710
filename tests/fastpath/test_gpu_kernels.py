"""Kernels that need a GPU: on stand-ins with their interfaces, and on a card where there is one."""

import itertools
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from mpt.fastpath import attention
from mpt.fastpath.attention import checked_varlen
from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.path import FastPath, Optimization
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss, tiny_lm, with_lora

pytest.importorskip("peft")


def stand_in_varlen(query, key, value, bounds, _, __, ___, *, scale, window_size):
    """torch's kernel needs a GPU. This has the signature of its oldest release, without grouped keys."""
    outputs = [
        F.scaled_dot_product_attention(
            *(part[start:end].transpose(0, 1) for part in (query, key, value)),
            is_causal=window_size == (-1, 0),
            scale=scale,
        )
        for start, end in itertools.pairwise(bounds.tolist())
    ]
    return torch.cat(outputs, 1).transpose(0, 1)


def test_a_variable_length_kernel_is_taken_only_if_it_is_right():
    def not_causal(*arguments, scale, window_size):
        return stand_in_varlen(*arguments, scale=scale, window_size=None)

    from torch.nn.attention.varlen import varlen_attn

    shapes = torch.device("cpu"), torch.float32, 4, 2, 8
    assert checked_varlen(stand_in_varlen, *shapes)
    assert not checked_varlen(not_causal, *shapes)
    assert not checked_varlen(varlen_attn, *shapes)


@pytest.fixture
def flash_calls(monkeypatch):
    """Gives the two operators under torch's own `varlen_attn` a CPU kernel. Lists each call's bounds."""
    calls = []

    def attend(query, key, value, bounds, causal, scale):
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        sample = torch.bucketize(torch.arange(len(query)), bounds, right=True)
        seen = sample[:, None] == sample
        scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[2] ** -0.5)
        return scores.masked_fill(~(seen.tril() if causal else seen), -torch.inf).softmax(2), key, value

    def forward(query, key, value, bounds, _, longest, __, dropout, causal, debug, *, scale=None, **___):
        assert bounds.dtype == torch.int32 and longest == bounds.diff().max()
        assert query.dtype == key.dtype == value.dtype != torch.float32
        assert all(part.stride(2) == 1 for part in (query, key, value))
        calls.append(bounds.tolist())
        with torch.autocast("cpu", enabled=False):
            odds, _, value = attend(query, key, value, bounds, causal, scale)
            output = torch.einsum("hqk,khd->qhd", odds, value.float()).to(query.dtype)
        return output, odds.sum(2), *(torch.empty(0) for _ in range(3))

    def backward(gradient, query, key, value, _, __, bounds, *others, scale=None, **___):
        odds, keys, values = attend(query, key, value, bounds, others[4], scale)
        slopes = torch.einsum("qhd,khd->hqk", gradient.float(), values.float())
        slopes = odds * (slopes - (odds * slopes).sum(2, keepdim=True)) * (scale or query.shape[2] ** -0.5)
        grouped = [
            torch.einsum("hqk,qhd->khd", left, right.float()).unflatten(1, (key.shape[1], -1)).sum(2)
            for left, right in ((slopes, query), (odds, gradient))
        ]
        return tuple(each.to(key) for each in (torch.einsum("hqk,khd->qhd", slopes, keys.float()), *grouped))

    monkeypatch.setattr(attention, "VARLEN_DEVICES", ("cpu",))
    checked_varlen.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
    checked_varlen.cache_clear()


@pytest.mark.parametrize("checkpointed", [False, True], ids=["stored", "recomputed"])
def test_torchs_variable_length_attention_takes_a_whole_row_in_one_call(flash_calls, checkpointed):
    model, batch = with_lora(tiny_lm("llama")), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    if checkpointed:
        checkpoint_modules(model, True)
    path, half = FastPath(model), Precision("fp16", torch.device("cpu"))
    assert not choose_optimizations(path)
    with half.forward():
        loss = path.token_losses(batch).losses.mean()
    assert flash_calls[-2:] == [[0, 10, 39, 47, 63]] * 2  # one for each layer
    with half.backward():
        found = gradients_of(model, loss)
    assert all((found[name] - value).norm() < 0.02 * value.norm() for name, value in expected.items())


class OverwritingSwiGlu(torch.autograd.Function):
    """Liger's kernel writes the gradients over its saved inputs, unseen by autograd."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, gradient):
        gate, up = (each.data for each in ctx.saved_tensors)
        found = torch.ops.aten.silu_backward(gradient * up, gate), gradient * F.silu(gate)
        return gate.copy_(found[0]), up.copy_(found[1])


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("right", [True, False], ids=["right", "wrong"])
def test_ligers_kernels_are_taken_only_if_they_are_right(monkeypatch, lora, right):
    model, batch = with_lora(tiny_lm("llama")) if lora else tiny_lm("llama"), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    kernels = types.SimpleNamespace(
        liger_swiglu=OverwritingSwiGlu.apply,
        liger_rms_norm=lambda x, w, eps, in_place: F.rms_norm(x, w.shape, w, eps if right else 1.0),
    )
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", kernels)
    path = FastPath(model)
    candidates = [*path.candidates(), Optimization.LIGER]
    monkeypatch.setattr(path, "candidates", lambda compiled: candidates)
    assert choose_optimizations(path).keys() == (set() if right else {Optimization.LIGER})
    found = gradients_of(model, path.token_losses(batch).losses.mean())
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_fast_path_on_a_gpu(dtype, lora):
    """In fp16 this takes the variable-length kernel, and Liger's, where the card has them."""
    model = tiny_lm("llama", hidden_size=64, head_dim=16)
    model = (with_lora(model) if lora else model).cuda()
    batch = {name: value.cuda() for name, value in chat_batch().items()}
    expected = gradients_of(model, own_loss(model, batch))
    path = FastPath(model)
    assert not choose_optimizations(path)
    with torch.autocast("cuda", torch.float16, enabled=dtype == torch.float16):
        loss = path.token_losses(batch).losses.mean()
    found = gradients_of(model, loss)
    assert all((found[name] - value).norm() < 0.05 * value.norm() for name, value in expected.items())

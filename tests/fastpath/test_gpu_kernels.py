"""Kernels that need a GPU: on stand-ins with their interfaces, and on a card where there is one."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpt.data.batches import on_host, to_device
from mpt.devices.local import device_for
from mpt.fastpath import varlen
from mpt.fastpath.check import choose_optimizations
from mpt.fastpath.masks import SampleMask
from mpt.fastpath.path import FastPath, Optimization
from mpt.fastpath.rows import Layout
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules
from mpt.precision.placement import FrozenWeights
from tests.support.pretend_cuda import PretendGpu
from tests.support.tiny_lms import chat_batch, gradients_of, own_loss, tiny_lm, with_lora

pytest.importorskip("peft")


CUDA = torch.device("cuda:0")
AMPERE, TURING, PASCAL = (8, 6), (7, 5), (6, 1)
GENERATIONS = [(AMPERE, "bf16"), (AMPERE, "fp32"), (TURING, "fp16"), (PASCAL, "fp32")]
WIDE_HEADS = {"hidden_size": 32, "head_dim": 8, "initializer_range": 0.1}


def on_gpu(model, precision, fast=True):
    """Inside a pretend GPU: the model's path, with its weights placed as a worker places them."""
    device_for(CUDA).activate(tf32=False)
    FrozenWeights(model, CUDA, []).settle(precision)
    path = FastPath(model)
    assert not (fast and choose_optimizations(path))
    return path


def take_pass(path, batch, name):
    precision = Precision(name, CUDA)
    with precision.forward():
        loss = path.token_losses(batch).losses.mean()
    with precision.backward():
        return gradients_of(path.model, loss)


def counts(gpu, work):
    before = np.array([gpu.operations, gpu.bytes_moved, gpu.waits])
    work()
    return np.array([gpu.operations, gpu.bytes_moved, gpu.waits]) - before


def assert_near(found, expected, tolerance):
    assert all(
        (found[name].cpu() - value).norm() < tolerance * value.norm() for name, value in expected.items()
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "kernel"),
    [
        (AMPERE, torch.bfloat16, 8, varlen.flash),
        (AMPERE, torch.float32, 8, varlen.memory_efficient),
        (TURING, torch.float16, 8, varlen.memory_efficient),
        (PASCAL, torch.float32, 6, varlen.memory_efficient),
        (TURING, torch.bfloat16, 8, None),
        (AMPERE, torch.float16, 12, None),
    ],
)
@pytest.mark.parametrize("windowed", [False, True])
def test_each_generation_gets_the_best_kernel_that_it_runs(capability, dtype, width, kernel, windowed):
    with PretendGpu(capability).installed(), torch.inference_mode():
        assert varlen.choose_kernel(CUDA, dtype, ((4, width), (2, width), (2, width)), windowed) is kernel


def test_a_kernel_whose_window_is_off_by_one_is_not_taken(monkeypatch):
    right = varlen.flash
    monkeypatch.setattr(varlen, "flash", lambda *inputs: right(*inputs[:-1], inputs[-1] + 1))
    with PretendGpu(AMPERE).installed():
        assert varlen.choose_kernel(CUDA, torch.bfloat16, ((2, 8),) * 3, True) is varlen.memory_efficient


@pytest.mark.parametrize(("capability", "precision"), [(AMPERE, "fp16"), (TURING, "fp16"), (PASCAL, "fp32")])
@pytest.mark.parametrize(
    ("architecture", "settings", "checkpointed"),
    [
        ("qwen3", {}, False),
        ("mistral", {"sliding_window": 12}, True),
        ("mistral", {"sliding_window": 12, "attn_implementation": "eager"}, False),
    ],
    ids=["qk-norm", "window-recomputed", "eager-in-groups"],
)
def test_each_generation_gives_the_models_own_gradients(
    capability, precision, architecture, settings, checkpointed
):
    model = with_lora(tiny_lm(architecture, **WIDE_HEADS, **settings))
    batch = chat_batch((11, 30, 9, 17, 27, 10))
    expected = gradients_of(model, own_loss(model, batch))
    checkpoint_modules(model, checkpointed)
    with PretendGpu(capability).installed():
        found = take_pass(on_gpu(model, precision), to_device(batch, CUDA), precision)
        assert_near(found, expected, 1e-4 if precision == "fp32" else 0.02)


def test_chunked_attention_is_not_taken_for_a_sliding_window():
    config = types.SimpleNamespace(attention_chunk_size=8, sliding_window=None)
    arguments = {"local_size": 8, "allow_is_causal_skip": True, "config": config}
    assert not SampleMask(Layout([20, 5], CUDA), None, arguments).suits_kernels
    assert SampleMask(Layout([8, 5], CUDA), None, arguments).suits_kernels


def test_the_mask_function_of_transformers_5_0_gets_each_blocks_queries():
    def make(cache_position, kv_length, kv_offset, local_size, **_):
        distances = cache_position[:, None] - (torch.arange(kv_length) + kv_offset)
        return (distances >= 0) & (distances < local_size)

    arguments = {"cache_position": torch.arange(9), "kv_length": 9, "kv_offset": 0, "local_size": 3}
    blocks = SampleMask(Layout([5, 4], torch.device("cpu")), make, arguments).blocks(5, torch.float32)
    assert [(mask == 0).int().tolist() for *_, mask in blocks] == [
        [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
        [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1]],
    ]


@pytest.mark.parametrize(("capability", "precision"), GENERATIONS)
@pytest.mark.parametrize(
    ("architecture", "settings", "lora"),
    [("llama", {}, True), ("llama", {}, False), ("mistral", {"sliding_window": 12}, True)],
    ids=["lora", "full", "window"],
)
def test_a_pass_takes_fewer_operations_than_the_plain_one_and_never_waits(
    capability, precision, architecture, settings, lora
):
    batch, totals = chat_batch([9 + 2 * number for number in range(16)]), []
    for fast in (True, False):
        found = []
        for depth in (2, 3):
            model = tiny_lm(architecture, num_hidden_layers=depth, **WIDE_HEADS, **settings)
            model = with_lora(model) if lora else model
            with PretendGpu(capability).installed() as gpu:
                path = on_gpu(model, precision, fast=False)
                path.use(path.candidates() if fast else [])
                work = functools.partial(take_pass, path, to_device(batch, CUDA), precision)
                if fast:
                    work()  # the first tries the kernels
                operations, _, waits = counts(gpu, work)
            assert not (fast and waits)
            found.append(operations)
        totals.append(found[0] + 28 * (found[1] - found[0]))  # at thirty blocks
    assert totals[0] < totals[1]


@pytest.mark.parametrize(("capability", "precision"), [(AMPERE, "bf16"), (TURING, "fp16")])
def test_a_token_moves_at_most_six_tenths_of_transformers_bytes_outside_products(capability, precision):
    """Llama 8B at a sixteenth of its width and depth. No token is padding, shared or uncounted."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "head_dim": 64, "num_key_value_heads": 1}
    tokens, half = torch.arange(128).view(2, 64), Precision(precision, CUDA)

    def llama():
        return tiny_lm("llama", vocab_size=500, initializer_range=0.02, **sizes)

    def plain_pass():
        with half.forward():
            loss = own_loss(plain, batch)
        with half.backward():
            loss.backward()

    # transformers' own norms are in the half type too, which is its cheapest set-up.
    plain, model = with_lora(llama().to(half.dtype)), with_lora(llama())
    with PretendGpu(capability).installed() as gpu:
        batch = to_device({"input_ids": tokens, "labels": tokens}, CUDA)
        work = functools.partial(take_pass, on_gpu(model, precision), batch, precision)
        plain.to(CUDA)
        work()
        assert counts(gpu, work)[1] <= 0.6 * counts(gpu, plain_pass)[1]


def test_the_host_keeps_a_batchs_tokens_until_they_change():
    tokens = torch.arange(12).view(2, 2, 3)
    with PretendGpu().installed() as gpu:
        there = to_device(tokens, CUDA)
        tokens.zero_()
        assert on_host(there.flatten(0, 1)[1:, 1]).tolist() == [4, 7, 10] and gpu.waits == 0
        there[0] += 1
        assert on_host(there)[0, 0].tolist() == [1, 2, 3] and gpu.waits == 1


def test_a_flash_attention_package_gets_a_half_type_in_the_check_and_in_fp32_passes(monkeypatch):
    from transformers import AttentionInterface

    def flash(module, query, key, value, mask, scaling, position_ids, **_):
        if query.dtype == torch.float32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        sample = (position_ids == 0).cumsum(1)
        seen = (sample[:, None, :, None] == sample[:, None, None]).tril()
        output = F.scaled_dot_product_attention(query, key, value, seen, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None

    model, batch = with_lora(tiny_lm("llama", **WIDE_HEADS)), chat_batch()
    expected = gradients_of(model, own_loss(model, batch))
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation = "flash_attention_2"
    path = FastPath(model)
    assert not choose_optimizations(path) and Optimization.JOINED in path.optimizations
    assert_near(gradients_of(model, path.token_losses(batch).losses.mean()), expected, 0.05)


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
@pytest.mark.parametrize("window", [None, 12])
def test_the_fast_path_on_a_gpu(dtype, lora, window):
    """This takes a variable-length kernel, and Liger's where they are installed."""
    assert varlen.choose_kernel(CUDA, dtype, ((4, 16), (2, 16), (2, 16)), bool(window))
    model = tiny_lm("mistral", sliding_window=window, hidden_size=64, head_dim=16)
    model = (with_lora(model) if lora else model).cuda()
    batch = {name: value.cuda() for name, value in chat_batch().items()}
    expected = gradients_of(model, own_loss(model, batch))
    path = FastPath(model)
    assert not choose_optimizations(path)
    with torch.autocast("cuda", torch.float16, enabled=dtype == torch.float16):
        loss = path.token_losses(batch).losses.mean()
    found = gradients_of(model, loss)
    assert all((found[name] - value).norm() < 0.05 * value.norm() for name, value in expected.items())

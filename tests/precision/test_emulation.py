import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mpt.precision.emulation import HalfEmulation
from mpt.precision.mode import Precision

PRODUCTS = {
    "linear": (F.linear, [(2, 3, 8), (5, 8), (5,)]),
    "batched": (torch.matmul, [(2, 3, 8), (2, 8, 4)]),
    "convolution": (lambda *each: F.conv2d(*each, padding=1), [(2, 3, 5, 5), (4, 3, 3, 3), (4,)]),
    "transposed": (F.conv_transpose1d, [(2, 3, 5), (3, 2, 3)]),
    "attention": (lambda *each: F.scaled_dot_product_attention(*each, is_causal=True), [(2, 2, 5, 8)] * 3),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact_results_rounded_to_half(name, dtype):
    op, shapes = PRODUCTS[name]
    torch.manual_seed(0)
    halves = [torch.randn(shape).to(dtype) for shape in shapes]

    def run(inputs, context):
        inputs = [each.requires_grad_() for each in inputs]
        with context:
            output = op(*inputs)
            return output, *torch.autograd.grad(output.sum(), inputs)

    exact = run([each.double() for each in halves], nullcontext())
    step = torch.finfo(dtype).eps
    for ours, theirs in zip(run(halves, HalfEmulation()), exact, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(
            ours.double(), theirs, rtol=step, atol=2 * step * (name == "attention") + 1e-5
        )


@pytest.mark.parametrize(("name", "high", "low"), [("fp16", torch.inf, 0), ("bf16", 2**17, 2**-26)])
def test_fp16_overflows_and_underflows_where_bf16_does_not(name, high, low):
    precision = Precision(name, "cpu")
    weight = torch.full((1, 1), 512.0, requires_grad=True)
    with precision.forward():
        assert F.linear(torch.full((1, 1), 256.0), weight).item() == high
        small = F.linear(torch.full((1, 1), 2.0**-13), weight)
    with precision.backward():
        (small.float() * 2**-13).backward()
    assert weight.grad.item() == low


@pytest.mark.parametrize("name", ["fp16", "bf16"])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_run(layer, name):
    torch.manual_seed(0)
    model, values, precision = layer(4, 4), torch.randn(3, 2, 4), Precision(name, "cpu")
    exact = torch.autograd.grad(model(values)[0].sum(), model.weight_hh_l0)
    with precision.forward():
        loss = model(values)[0].sum()
    with precision.backward():
        torch.testing.assert_close(torch.autograd.grad(loss, model.weight_hh_l0), exact, atol=0.03, rtol=0.03)


def test_a_half_pass_does_not_import_the_compiler():
    script = """
import sys, torch
from mpt.precision import choice, mode, overflow_debugger, replay, scaler
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2), torch.nn.Softmax(-1))
assert replay.stays_finite(model, lambda: model(torch.ones(1, 2)).sum(), mode.Precision("fp16", "cpu"))
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

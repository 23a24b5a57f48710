"""torch's GPU kernels for causal attention over samples of unlike lengths, all in one call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.devices.local import is_out_of_memory
from mpt.fastpath.rows import Layout

# Takes the query, key and value as (tokens, heads, width), the layout, the scale, and the sliding window:
# how many keys a query sees, its own included.
Kernel = Callable[[Tensor, Tensor, Tensor, Layout, float | None, int | None], Tensor]

_CAUSAL = 1  # the memory-efficient kernel's number for that mask
_TRIAL_LENGTHS, _TRIAL_WINDOW = [19, 5, 150], 37  # the longest spans several of a kernel's tiles


def flash(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """Run flash attention, which needs a half type and compute capability 8.0."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    else:
        key, value = _repeated(key, query), _repeated(value, query)
    longest = max(layout.lengths)
    output: Any = varlen_attn(query, key, value, layout.bounds, layout.bounds, longest, longest, **options)
    return output


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """Run the memory-efficient kernel, which also takes fp32 and older cards."""
    return _MemoryEfficient.apply(query[None], key[None], value[None], layout, scale, window).squeeze(0)


class _MemoryEfficient(torch.autograd.Function):
    """torch's own derivative forgets the window, and would keep the repeated key and value heads."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: Any, window: Any
    ) -> Tensor:
        ctx.samples = layout.bounds, layout.bounds, max(layout.lengths), max(layout.lengths)
        ctx.options = {"scale": scale, "window_size": window}
        inputs = query, _repeated(key, query), _repeated(value, query), None
        output, log_sum_exp, *ctx.random_state, _, _ = torch.ops.aten._efficient_attention_forward(
            *inputs, *ctx.samples, 0.0, _CAUSAL, True, **ctx.options
        )
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp = ctx.saved_tensors
        inputs = gradient.contiguous(), query, _repeated(key, query), _repeated(value, query), None, output
        for_query, *repeated, _ = torch.ops.aten._efficient_attention_backward(
            *inputs, *ctx.samples, log_sum_exp, 0.0, *ctx.random_state, _CAUSAL, False, **ctx.options
        )
        if key.shape[2] != query.shape[2]:
            repeated = [each.unflatten(2, (key.shape[2], -1)).sum(3) for each in repeated]
        return for_query, *repeated, None, None, None


@functools.cache
def choose_kernel(
    device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], windowed: bool
) -> Kernel | None:
    """Return the fastest kernel that runs here, and gives the output and gradients of plain attention.

    `shapes` are the heads and width of the query, the key and the value.
    """
    layout, window = Layout(_TRIAL_LENGTHS, device), _TRIAL_WINDOW if windowed else None
    tolerance, generator = 1e-3 if dtype == torch.float32 else 0.03, torch.Generator().manual_seed(0)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # Inside a checkpointed block, what the trial saves must not count among the block's own tensors.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        query, key, value = parts = [
            torch.randn(sum(layout.lengths), *shape, generator=generator).to(device, dtype).requires_grad_()
            for shape in shapes
        ]
        plain = _masked_attention(query, key, value, layout, window)
        expected = plain.detach(), *torch.autograd.grad(plain, parts, plain.detach())
        for kernel in (flash, memory_efficient):
            try:
                output = kernel(query, key, value, layout, None, window)
                found = output.detach(), *torch.autograd.grad(output, parts, plain.detach())
            except (ImportError, RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                continue
            pairs = zip(found, expected, strict=True)
            if all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs in pairs):
                return kernel
    return None


def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None
) -> Tensor:
    positions = torch.cat([torch.arange(length) for length in layout.lengths])
    distances = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (distances >= 0) & (distances <= positions[:, None]) & (distances < (window or len(query)))
    heads = [_repeated(part, query).float().transpose(0, 1)[None] for part in (query, key, value)]
    output = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], seen.to(query.device))
    return output[0].transpose(0, 1).to(query.dtype).contiguous()


def _repeated(heads: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[-2] // heads.shape[-2]
    return heads if groups == 1 else heads.repeat_interleave(groups, -2)


@functools.cache
def _takes_grouped_heads(kernel: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters

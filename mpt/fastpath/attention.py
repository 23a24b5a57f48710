"""Attention over a joined row, one sample at a time, through transformers' attention interface.

The model's own attention and mask functions do the work, so sliding windows and the like are kept. Its
cost is that of the samples, not the square of the row. Any other call of the model passes through.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.fastpath.linear import recomputable, without_autocast
from mpt.fastpath.masks import SampleMask
from mpt.fastpath.rows import Layout

PREFIX = "per_sample_"
WRAPPED = ("sdpa", "eager")  # transformers' flash attention finds the samples by their positions
VARLEN_DEVICES = ("cuda",)
CPU_FP32_TOKENS = 384  # up to this length, torch's attention on a CPU is faster in fp32 than in bf16

_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


def can_go_per_sample(config: Any) -> bool:
    return _own_attention(config) in WRAPPED


def _own_attention(config: Any) -> str:
    return (config._attn_implementation or "").removeprefix(PREFIX)


def set_per_sample_attention(config: Any, enabled: bool) -> bool:
    """Switch a model's attention, and say whether it now goes sample by sample."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if not can_go_per_sample(config):
        return False
    own = _own_attention(config)
    AttentionInterface.register(PREFIX + own, torch.compiler.disable(functools.partial(_attention, own)))
    AttentionMaskInterface.register(PREFIX + own, torch.compiler.disable(functools.partial(_mask, own)))
    config._attn_implementation = PREFIX + own if enabled else own
    return enabled


@contextlib.contextmanager
def laid_out(layout: Layout | None) -> Iterator[None]:
    """For a forward pass over a row with this layout."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def _mask(own: str, **arguments: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    make, layout = ALL_MASK_ATTENTION_FUNCTIONS[own], _layout.get()
    return make(**arguments) if layout is None else SampleMask(layout, make, arguments)


def _attention(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Takes (batch, heads, tokens, width), and returns (batch, tokens, heads, width)."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if own == "eager":
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[own]
    if not isinstance(attention_mask, SampleMask):
        return attend(module, query, key, value, attention_mask, **options)
    layout, causal = attention_mask.layout, attention_mask.is_plainly_causal
    parts = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    if layout.spread is not None:
        parts = [part.index_select(0, layout.spread) for part in parts]
    plain = own == "sdpa" and causal and not options.get("dropout") and options.get("softcap") is None
    if plain and query.device.type in VARLEN_DEVICES and (kernel := _torch_varlen(query, key, value)):
        query, key, value = (part.to(value.dtype) for part in parts)
        outputs = [kernel(query, key, value, layout, options.get("scaling"))]
    else:
        outputs = []
        for sample in zip(*(part.split(layout.lengths) for part in parts), strict=True):
            length = len(sample[0])
            query, key, value = (part.transpose(0, 1)[None] for part in sample)
            if plain and value.is_cpu and value.dtype != torch.float32 and length <= CPU_FP32_TOKENS:
                with without_autocast(value):
                    widened = (part.float() for part in (query, key, value))
                    outputs.append(attend(module, *widened, None, **options)[0].squeeze(0))
                continue
            for rows, seen, mask in attention_mask.blocks(length, value.dtype):
                block = query[:, :, rows], key[:, :, seen], value[:, :, seen]
                outputs.append(attend(module, *block, mask, **options)[0].squeeze(0))
    if len(outputs) == 1 and layout.gather is None:
        return outputs[0][None].to(value.dtype), None
    # Attention keeps each sample's output for its backward pass, so the row need not be kept as well.
    join = functools.partial(_join, layout.gather, value.dtype)
    return recomputable(join(*outputs), join, *outputs)[None], None


def _join(gather: Tensor | None, dtype: torch.dtype, *outputs: Tensor) -> Tensor:
    row = torch.cat([output.to(dtype) for output in outputs]) if len(outputs) > 1 else outputs[0].to(dtype)
    return row if gather is None else row.index_select(0, gather)


Varlen = Callable[[Tensor, Tensor, Tensor, Layout, float | None], Tensor]


def _torch_varlen(query: Tensor, key: Tensor, value: Tensor) -> Varlen | None:
    """torch's variable-length flash attention, where this card and these shapes can use it."""
    if value.dtype == torch.float32 or key.shape != value.shape:
        return None
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return checked_varlen(varlen_attn, query.device, value.dtype, query.shape[1], key.shape[1], key.shape[3])


@functools.cache
def checked_varlen(
    kernel: Callable[..., Any],
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
) -> Varlen | None:
    """`kernel` ready to call, if it runs and gives the output and gradients of attention on each sample."""
    groups = heads // key_heads
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(kernel).parameters else {}

    def call(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None) -> Tensor:
        if not grouped:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        bounds, longest = layout.bounds, max(layout.lengths)
        return kernel(
            query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=(-1, 0), **grouped
        )

    layout, generator = Layout([19, 5, 40], device), torch.Generator().manual_seed(0)
    # Inside a checkpointed block, what the trial saves must not count among the block's own tensors.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        parts = [
            torch.randn(64, count, width, generator=generator).to(device, dtype).requires_grad_()
            for count in (heads, key_heads, key_heads)
        ]
        samples = zip(*(part.transpose(0, 1)[None].split(layout.lengths, 2) for part in parts), strict=True)
        each = [
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in samples
        ]
        expected = torch.cat(each, 2)[0].transpose(0, 1)
        try:
            found = call(parts[0], parts[1], parts[2], layout, None)
            results = [
                (out.detach(), *torch.autograd.grad(out, parts, expected.detach()))
                for out in (found, expected)
            ]
        except (RuntimeError, TypeError, ValueError):
            return None
    agree = all((ours - theirs).norm() <= 0.03 * theirs.norm() for ours, theirs in zip(*results, strict=True))
    return call if agree else None

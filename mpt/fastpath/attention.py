"""Attention over a joined row, each sample by itself, through transformers' attention interface.

On a GPU one of torch's variable-length kernels takes the whole row, where it can. Otherwise the model's own
attention and mask functions do the work. Either way the cost is that of the samples, not the square of the
row. Any other call of the model passes through.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mpt.devices.local import device_for
from mpt.fastpath.linear import compute_dtype, recomputable, without_autocast
from mpt.fastpath.masks import SampleMask
from mpt.fastpath.rows import Groups, Layout
from mpt.fastpath.varlen import choose_kernel

PREFIX = "per_sample_"
WRAPPED = ("sdpa", "eager")  # transformers' flash attention finds the samples by their positions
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
    layout, device = attention_mask.layout, device_for(query.device)
    parts = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    plain = own == "sdpa" and not options.get("dropout") and options.get("softcap") is None
    kernel, dtype, window = None, compute_dtype(value), attention_mask.window
    if plain and attention_mask.suits_kernels and device.has_varlen_attention:
        kernel = choose_kernel(query.device, dtype, tuple(part.shape[1:] for part in parts), bool(window))
    if kernel or device.is_host or not attention_mask.is_causal:
        groups = Groups([(1, length) for length in layout.lengths], layout.spread, layout.gather)
    else:  # a GPU would idle between a call for each sample, and a causal mask hides padding on the right
        groups = layout.padded_groups
    if kernel:
        parts = [part.to(dtype) for part in parts]
    if groups.spread is not None:
        parts = [part.index_select(0, groups.spread) for part in parts]
    if kernel:
        outputs = [kernel(parts[0], parts[1], parts[2], layout, options.get("scaling"), window)]
    else:
        widens = plain and device.is_host and value.dtype != torch.float32 and attention_mask.needs_no_tensor
        run, dtype = functools.partial(attend, module, **options), value.dtype
        outputs = list(_group_by_group(run, parts, groups.shapes, attention_mask, widens))
    if len(outputs) == 1 and groups.gather is None:
        return outputs[0][None].to(dtype), None
    # Attention keeps each sample's output for its backward pass, so the row need not be kept as well.
    join = functools.partial(_join, groups.gather, dtype)
    return recomputable(join(*outputs), join, *outputs)[None], None


def _group_by_group(
    attend: Callable[..., Any],
    parts: list[Tensor],
    shapes: list[tuple[int, int]],
    mask: SampleMask,
    widens: bool,
) -> Iterator[Tensor]:
    """Yield the attention's output in order. It and each of `parts` are (tokens, heads, width)."""
    pieces = (part.split([count * length for count, length in shapes]) for part in parts)
    for (count, length), *group in zip(shapes, *pieces, strict=True):
        query, key, value = (part.unflatten(0, (count, length)).transpose(1, 2) for part in group)
        if widens and length <= CPU_FP32_TOKENS:
            with without_autocast(value):
                blocks = [attend(query.float(), key.float(), value.float(), None)[0]]
        elif length <= mask.block:
            blocks = [attend(query, key, value, next(mask.blocks(length, value.dtype))[2])[0]]
        else:
            blocks = [
                attend(query[:, :, rows], key[:, :, seen], value[:, :, seen], added)[0]
                for rows, seen, added in mask.blocks(length, value.dtype)
            ]
        if count > 1 and len(blocks) > 1:
            blocks = [torch.cat(blocks, 1)]
        yield from (block.flatten(0, 1) for block in blocks)


def _join(gather: Tensor | None, dtype: torch.dtype, *outputs: Tensor) -> Tensor:
    row = torch.cat([output.to(dtype) for output in outputs]) if len(outputs) > 1 else outputs[0].to(dtype)
    return row if gather is None else row.index_select(0, gather)

"""Wrappers that let a GPU's attention kernels take the calls that they would refuse.

transformers passes `enable_gqa=True` for a batch without padding. In torch 2.13 the memory-efficient kernel
refuses that, and the flash kernel needs a half type, no mask and compute capability 8.0. That leaves the math
kernel, which keeps a length × length matrix for each head. With the key and value heads repeated, the
memory-efficient kernel takes the call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_torch_attention = F.scaled_dot_product_attention


def avoid_math_attention(has_flash: bool) -> None:
    """Have `F.scaled_dot_product_attention` repeat grouped heads wherever the flash kernel cannot run."""
    F.scaled_dot_product_attention = _attention(has_flash)


@functools.cache
def _attention(has_flash: bool) -> Callable[..., Tensor]:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles this function without this branch
            grouped = enable_gqa and query.is_cuda and not query.is_nested
            if grouped and not (has_flash and attn_mask is None and _runs_in_half(query)):
                key, value = _repeated(key, query.shape[-3]), _repeated(value, query.shape[-3])
            if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
                # It holds no values, and acts only when it is called for the function that F has now.
                args = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
                return attn_mask.__torch_function__(F.scaled_dot_product_attention, (), args, {})
        return _torch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    return scaled_dot_product_attention


def _runs_in_half(query: Tensor) -> bool:
    return query.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled("cuda")


def _repeated(heads: Tensor, count: int) -> Tensor:
    return heads.repeat_interleave(count // heads.shape[-3], dim=-3)


def let_flash_take_fp32(model: torch.nn.Module) -> bool:
    """Return whether a model uses a flash attention package through transformers, and let that run in fp32.

    Such a package takes only half types, and checks, validation and inference run in fp32. There the
    attention alone is now computed in bf16.
    """
    name = getattr(getattr(model, "config", None), "_attn_implementation", None) or ""
    if "flash" not in name:
        return False
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attend = ALL_ATTENTION_FUNCTIONS.get(name)
    if attend is not None and getattr(attend, "func", None) is not _flash_in_half:
        AttentionInterface.register(name, functools.partial(_flash_in_half, attend))
    return True


def _flash_in_half(
    attend: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if query.dtype != torch.float32 or torch.is_autocast_enabled(query.device.type):
        return attend(module, query, key, value, *args, **kwargs)
    output, weights = attend(module, query.bfloat16(), key.bfloat16(), value.bfloat16(), *args, **kwargs)
    return output.float(), weights

"""A mixture's experts in 4 or 8 bits. Each of their projections is one 3-D parameter, and no linear layer.

The experts keep their own `forward`, and any adapter that peft has put around them. Their weights are
unpacked for the length of a call, and again in the backward pass, so one layer's exist at a time.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.precision.modules import recompute

_BLOCK = 64  # the weights that share a scale in nf4
_SLICE = 2**22  # the weights that are quantized at once, since that takes several fp32 copies


def stacked_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the module's own parameters that hold a matrix for each expert."""
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if each.ndim == 3 and "Experts" in type(module).__name__}


def quantized_experts(experts: nn.Module, kind: str, device: torch.device) -> nn.Module:
    """Return a twin of the module with packed weights on `device`. It runs only under `unpack_for_calls`."""
    twin: Any = copy.copy(experts)
    vars(twin).update({name: each.copy() for name, each in vars(experts).items() if isinstance(each, dict)})
    twin.packed_shapes = {name: weight.shape for name, weight in stacked_weights(experts).items()}
    for name, weight in stacked_weights(experts).items():
        packed, scales = _pack(weight, kind, device)
        # As integers, the scales go wherever the packed weights go, and no precision rounds them.
        parts = ((name, packed, weight.numel()), (f"{name}_scales", scales.view(torch.int32), 0))
        for key, values, count in parts:
            twin.register_parameter(key, nn.Parameter(values, requires_grad=False))
            twin.get_parameter(key).stands_for = count
    twin.register_state_dict_post_hook(_leave_out_packed)
    return twin


def unpack_for_calls(outermost: nn.Module) -> None:
    """Have quantized experts unpacked while this module runs: the experts themselves, or their adapter."""
    outermost.forward = functools.partial(_unpacked_forward, outermost, outermost.forward)
    recompute(outermost, unless_nested=True)


def rounded(weight: Tensor, kind: str) -> Tensor:
    """Return the values that quantizing leaves of a stacked weight."""
    return _unpack(*_pack(weight, kind, weight.device), weight.shape, weight.dtype)


def _unpacked_forward(outermost: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    experts = outermost.get_base_layer() if hasattr(outermost, "base_layer") else outermost
    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    kind, packed = hidden.device.type, experts._parameters
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    experts._parameters = packed | {
        name: nn.Parameter(
            _unpack(packed[name], packed[f"{name}_scales"].view(torch.float32), shape, dtype), False
        )
        for name, shape in experts.packed_shapes.items()
    }
    try:
        return forward(*args, **kwargs)
    finally:
        experts._parameters = packed


def _pack(weight: Tensor, kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the packed values and their scales: one for each block in nf4, and for each row in int8."""
    from bitsandbytes import functional

    rows = weight.detach().flatten(0, 1)
    packed, scales = [], []
    for part in rows.flatten().split(_SLICE) if kind == "nf4" else rows.split(_SLICE // rows.shape[1]):
        if kind == "nf4":
            whole_blocks = F.pad(part.to(device).float(), (0, -len(part) % _BLOCK))
            values, state = functional.quantize_4bit(whole_blocks, blocksize=_BLOCK, quant_type="nf4")
            scale = state.absmax
        else:
            values, scale, _ = functional.int8_vectorwise_quant(part.to(device, torch.float16, copy=True))
        packed.append(values)
        scales.append(scale)
    return torch.cat(packed), torch.cat(scales)


def _unpack(packed: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    from bitsandbytes import functional

    if packed.dtype == torch.int8:
        values = torch.empty_like(packed, dtype=dtype)
        return torch.mul(packed, scales[:, None] / 127, out=values).view(shape)
    blocks = torch.Size((len(scales), _BLOCK))
    state = functional.QuantState(scales, blocks, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(packed.data, state).flatten()[: shape.numel()].view(shape)


def _leave_out_packed(experts: Any, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in experts.packed_shapes:
        del state[prefix + name], state[f"{prefix}{name}_scales"]

"""Frozen linear layers in 4 or 8 bits (QLoRA), through bitsandbytes.

A model is built, saved and planned for with its weights as they were published. They are quantized a
layer at a time, on their way to the device.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt.errors import InputError
from mpt.extras import require
from mpt.precision.modules import fp32_members, repeated_blocks

OUTLIER_THRESHOLD = 6.0  # of LLM.int8(), as in transformers


def linear_layers(model: nn.Module, fp32_modules: Sequence[str] = ()) -> dict[str, Any]:
    """By name, the layers that can be quantized: the blocks' own, so neither the head nor an adapter."""
    inside = {module for block in repeated_blocks(model) for module in block.modules()}
    inside -= fp32_members(model, fp32_modules)
    delicate = {"lora_A", "lora_B", *(getattr(model, "_keep_in_fp32_modules", None) or ())}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside
        and (type(module) is nn.Linear or _is_transposed(module))
        and delicate.isdisjoint(name.split("."))
    }


def quantize_layers(model: nn.Module, kind: str, device: torch.device, fp32_modules: Sequence[str]) -> None:
    """Replace the frozen linear layers by quantized ones on `device`. State dicts leave their weights out."""
    # LLM.int8() would say at every call that it rounds its input to fp16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    for name in _frozen_layers(model, fp32_modules):
        model.set_submodule(name, _quantized(model.get_submodule(name), kind, device))


def round_layers(model: nn.Module, kind: str, fp32_modules: Sequence[str]) -> None:
    """Give the frozen linear layers the values that quantizing leaves, so that an adapter can be merged."""
    bnb = _bitsandbytes()
    for name in _frozen_layers(model, fp32_modules):
        layer: Any = model.get_submodule(name)
        weight = _quantized(layer, kind, torch.device("cpu")).weight
        if kind == "nf4":
            rounded = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        else:
            rounded = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        layer.weight.data = (rounded.T if _is_transposed(layer) else rounded).contiguous().to(layer.weight)


def element_count(parameter: nn.Parameter) -> int:
    """The weights that a parameter stands for. nf4 packs two into each element."""
    packed = getattr(parameter, "quant_state", None)
    return packed.shape.numel() if packed is not None else parameter.numel()


def _bitsandbytes() -> Any:
    return require("bitsandbytes", "bitsandbytes", "model.quantize")


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer, which keeps its weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _frozen_layers(model: nn.Module, fp32_modules: Sequence[str]) -> list[str]:
    layers = linear_layers(model, fp32_modules)
    if not (names := [name for name, layer in layers.items() if not layer.weight.requires_grad]):
        raise InputError("model.quantize: this model's blocks have no frozen linear layer. Remove the key.")
    return names


def _quantized(layer: Any, kind: str, device: torch.device) -> Any:
    bnb = _bitsandbytes().nn
    weight = (layer.weight.T if _is_transposed(layer) else layer.weight).detach().to(device).float()
    outputs, inputs = weight.shape
    options = {"bias": False, "device": "meta"}
    if kind == "nf4":
        new = bnb.Linear4bit(inputs, outputs, compute_dtype=torch.float32, **options)
        new.weight = bnb.Params4bit(weight, quant_type="nf4", compress_statistics=False, module=new).to(
            device
        )
        new.support_avx512bf16_for_cpu = False  # or a validation would repack the weight for inference only
    else:
        new = bnb.Linear8bitLt(
            inputs, outputs, has_fp16_weights=False, threshold=OUTLIER_THRESHOLD, **options
        )
        new.weight = bnb.Int8Params(weight.cpu(), requires_grad=False).to(device)
    new.bias = layer.bias
    new.register_forward_pre_hook(_follow_autocast)
    new.register_state_dict_post_hook(_keep_only_bias)
    return new.train(layer.training)


def _follow_autocast(layer: Any, args: tuple[Tensor]) -> tuple[Tensor]:
    """Compute in the type that a plain linear layer would. bitsandbytes fixes its own at the first call."""
    (inputs,) = args
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
    if hasattr(layer, "compute_dtype"):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
    return (inputs.to(dtype),)


def _keep_only_bias(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in [name for name in state if name.startswith(prefix) and name != f"{prefix}bias"]:
        del state[name]

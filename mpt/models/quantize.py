"""Frozen linear layers and experts in 4 or 8 bits (QLoRA), through bitsandbytes.

A model is built, saved and planned for with floating-point weights. The loader marks the layers to
quantize, and they are quantized one at a time, on their way to the device.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpt.config import Config
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.experts import quantized_experts, rounded, stacked_weights, unpack_for_calls
from mpt.models.mapped import spilled
from mpt.precision.modules import fp32_members, repeated_blocks

OUTLIER_THRESHOLD = 6.0  # of LLM.int8(), as in transformers
_PROBED = 16  # layers, which is two blocks of most models
_MARK = "quantize_to"  # the attribute of a layer that is to be quantized


def quantizable_layers(model: nn.Module, fp32_modules: Sequence[str] = ()) -> dict[str, Any]:
    """By name, the layers that can be quantized: the blocks' own, so neither the head nor an adapter."""
    inside = {module for block in repeated_blocks(model) for module in block.modules()}
    inside -= fp32_members(model, fp32_modules)
    delicate = {"lora_A", "lora_B", *(getattr(model, "_keep_in_fp32_modules", None) or ())}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside
        and (type(module) is nn.Linear or _is_transposed(module) or stacked_weights(module))
        and delicate.isdisjoint(name.split("."))
    }


def matrices(layer: Any) -> dict[str, nn.Parameter]:
    """Return the weights of a layer that quantizing takes, which leaves out biases."""
    return stacked_weights(layer) or {"weight": layer.weight}


def mark_layers(
    model: nn.Module, kind: str, fp32_modules: Sequence[str], kept: Collection[str], experts: bool
) -> None:
    """Mark the frozen layers for quantizing. `kept` names layers of the bare model to leave out."""
    _bitsandbytes()
    layers = [
        layer
        for name, layer in quantizable_layers(model, fp32_modules).items()
        if not any(weight.requires_grad for weight in matrices(layer).values())
        and (experts or not stacked_weights(layer))
        and _adapted(name).removeprefix("base_model.model.") not in kept
    ]
    if not layers:
        raise InputError("model.quantize: this model's blocks have no frozen linear layer. Remove the key.")
    if any(map(_is_transposed, layers)) and any("lora_magnitude" in n for n, _ in model.named_parameters()):
        raise InputError("model.quantize: DoRA cannot go on quantized Conv1D layers. Remove either.")
    for layer in layers:
        setattr(layer, _MARK, kind)


def marked_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if _MARK in vars(module)}


def quantization_of(model: nn.Module) -> str | None:
    """Return `nf4` or `int8` if layers are still to be quantized. `model.quantize` need not be set."""
    return next((getattr(layer, _MARK) for layer in marked_layers(model).values()), None)


def with_quantization(config: Config, model: nn.Module) -> Config:
    """Return the config with the `model.quantize` that the model has, for the rules that go by that key."""
    settings = config.model.model_copy(update={"quantize": quantization_of(model)})
    return config.model_copy(update={"model": settings})


def quantize_layers(model: nn.Module, device: torch.device) -> None:
    """Replace the marked layers by quantized ones on `device`. State dicts leave their weights out."""
    # LLM.int8() would say at every call that it rounds its input to fp16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    for name in list(marked_layers(model)):
        layer = model.get_submodule(name)
        if stacked_weights(layer):
            model.set_submodule(name, twin := quantized_experts(layer, getattr(layer, _MARK), device))
            delattr(twin, _MARK)
            unpack_for_calls(model.get_submodule(_adapted(name)))
        else:
            model.set_submodule(name, _quantized(layer, device))


@contextlib.contextmanager
def quantized_for_now(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let the model compute as it will once it is quantized, and then put its layers back."""
    layers = marked_layers(model)
    try:
        quantize_layers(model, device)
        yield
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer)
            if stacked_weights(layer):
                vars(model.get_submodule(_adapted(name))).pop("forward", None)


def round_layers(model: nn.Module) -> None:
    """Give the marked layers the values that quantizing leaves, so that an adapter can be merged."""
    for layer in marked_layers(model).values():
        for weight in (stacked := stacked_weights(layer)).values():
            weight.data = rounded(weight, getattr(layer, _MARK))
        if not stacked:
            values = _values(_quantized(layer, torch.device("cpu")))
            layer.weight.data = (values.T if _is_transposed(layer) else values).contiguous().to(layer.weight)
        delattr(layer, _MARK)


def has_erasable_update(model: nn.Module) -> bool:
    """Return whether marked layers lie near quantized values, but not on them, as a merged QLoRA's do.

    Such weights lose far less to quantizing than the same weights do after a little noise.
    """
    draw = torch.Generator().manual_seed(0)

    def error(weight: Tensor, kind: str) -> Tensor:
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
        setattr(layer, _MARK, kind)
        return (_values(_quantized(layer, torch.device("cpu"))) - weight).abs()

    for layer in [each for each in marked_layers(model).values() if not stacked_weights(each)][-_PROBED:]:
        weight = (layer.weight.T if _is_transposed(layer) else layer.weight)[:64].detach().float()
        noisy = weight * (1 + 0.1 * torch.randn(weight.shape, generator=draw))
        own, usual = (error(each.contiguous(), getattr(layer, _MARK)) for each in (weight, noisy))
        moved = own > weight.abs() / 64  # by more than a half type rounds
        if moved.float().mean() > 0.02 and own.norm() < 0.7 * usual.norm() and weight.numel() >= 1024:
            return True
    return False


def unpack_checkpoint(model: Any, widen: bool) -> tuple[str | None, list[str]]:
    """Turn the layers that transformers loaded with bitsandbytes into plain ones of the same values.

    Each goes to a mapped file as it is unpacked, so host memory holds one at a time.
    Returns the kind of quantizing that gives those values again, if any, and the layers that had none.
    """
    from transformers.pytorch_utils import Conv1D

    bnb, kinds = _bitsandbytes().nn, set()
    kept = [name for name, layer in quantizable_layers(model).items() if not stacked_weights(layer)]
    for name in [n for n, m in model.named_modules() if isinstance(m, bnb.Linear4bit | bnb.Linear8bitLt)]:
        layer = model.get_submodule(name)
        state = getattr(layer.weight, "quant_state", None)
        kinds.add(
            "int8" if not state else "nf4" if (state.quant_type, state.blocksize) == ("nf4", 64) else None
        )
        weight = _values(layer).float() if widen else _values(layer)
        transposed = getattr(layer, "source_cls", None) is Conv1D
        with torch.device("meta"):
            plain = Conv1D(*weight.shape) if transposed else nn.Linear(weight.shape[1], len(weight))
        plain.weight = nn.Parameter(spilled(weight.T if transposed else weight))
        plain.bias = layer.bias if layer.bias is None else nn.Parameter(layer.bias.detach().float())
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(flag, None)
    return kinds.pop() if len(kinds) == 1 else None, kept


def element_count(parameter: nn.Parameter) -> int:
    """The weights that a parameter stands for. nf4 packs two into each element."""
    packed = getattr(parameter, "quant_state", None)
    return packed.shape.numel() if packed is not None else getattr(parameter, "stands_for", parameter.numel())


def _adapted(name: str) -> str:
    """Return the name of the outermost adapter around a layer, or else the layer's own."""
    return name.replace(".base_layer", "")


def _bitsandbytes() -> Any:
    return require("bitsandbytes", "bitsandbytes", "model.quantize")


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer, which keeps its weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _values(layer: Any) -> Tensor:
    functional, weight = _bitsandbytes().functional, layer.weight
    if getattr(weight, "quant_state", None):
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    return functional.int8_vectorwise_dequant(weight.data, weight.SCB)


def _quantized(layer: Any, device: torch.device) -> Any:
    bnb, kind = _bitsandbytes().nn, getattr(layer, _MARK)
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

"""Counting a model's parameters, as the memory planner needs them."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mpt.config import Config
from mpt.memory.data_flow import Behaviour
from mpt.memory.planner.inputs import QUANTIZED_BYTES, ModelSize, Weights
from mpt.models.mapped import is_mapped
from mpt.models.quantize import marked_layers, matrices, quantizable_layers, quantization_of
from mpt.precision.modules import fp32_parameters, outermost, repeated_blocks


def measure_size(config: Config, model: nn.Module, seen: Behaviour) -> ModelSize:
    """Count a model, which may be on the meta device. Its layers are at most marked for quantizing."""
    parameters = dict(model.named_parameters())
    kept = fp32_parameters(model, config.precision.fp32_modules)
    always_fp32 = {each for name, each in parameters.items() if name in kept}
    layers = quantizable_layers(model, config.precision.fp32_modules) if config.model.hf else {}
    quantizable, quantized = _matrices(layers.values()), _matrices(marked_layers(model).values())
    quantize = quantization_of(model)

    def count(tensors: Iterable[Tensor]) -> Weights:
        trainable = frozen = shrinkable = 0
        fixed = 0.0
        for each in tensors:
            shrinkable += each.numel() if each in quantizable and not quantize else 0
            if not isinstance(each, nn.Parameter) or not each.is_floating_point():
                fixed += each.nbytes
            elif each.requires_grad:
                trainable += each.numel()
            elif quantize and each in quantized:
                fixed += each.numel() * QUANTIZED_BYTES[quantize]
            elif each in always_fp32:
                fixed += 4 * each.numel()
            else:
                frozen += each.numel()
        return Weights(trainable=trainable, frozen=frozen, fixed_bytes=round(fixed), quantizable=shrinkable)

    whole = {*parameters.values(), *model.buffers()}
    blocks = [{*block.parameters(), *block.buffers()} for block in outermost(repeated_blocks(model))]
    outside = whole.difference(*blocks)
    return ModelSize(
        whole=count(whole),
        blocks=tuple(map(count, blocks)),
        outside_blocks=count(outside),
        before=count(outside - {parameters.get(name) for name in seen.after}),
        after=count(outside - {parameters.get(name) for name in seen.before}),
        tensors=tuple(each.numel() for each in parameters.values() if each.requires_grad),
        largest_quantizable=max((each.numel() for each in quantized or quantizable), default=0),
        quantized=bool(quantized),
        idle_blocks=seen.idle_blocks,
    )


def _matrices(layers: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Return a linear layer's weight, or the stacked weights of a mixture's experts, and no bias."""
    return {each for layer in layers for each in matrices(layer).values()}


def held_bytes(model: nn.Module) -> int:
    """Return what the model takes of its process's own memory, or would take if it were not on `meta`."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    held = {
        each.untyped_storage() for each in tensors if each.layout == torch.strided and not is_mapped(each)
    }
    return sum(storage.nbytes() for storage in held)

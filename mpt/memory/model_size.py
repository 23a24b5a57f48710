"""Counting a model's parameters, as the memory planner needs them."""

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from mpt.config import Config
from mpt.memory.planner.inputs import QUANTIZED_BYTES, ModelSize, Weights
from mpt.models.mapped import is_mapped
from mpt.models.quantize import linear_layers
from mpt.precision.modules import fp32_parameters, repeated_blocks


def measure_size(config: Config, model: nn.Module) -> ModelSize:
    """`model` may be on the meta device. It is not quantized yet, whatever `model.quantize` says."""
    parameters = dict(model.named_parameters())
    kept = fp32_parameters(model, config.precision.fp32_modules)
    always_fp32 = {each for name, each in parameters.items() if name in kept}
    layers = linear_layers(model, config.precision.fp32_modules) if config.model.hf else {}
    linear = {layer.weight for layer in layers.values()}
    quantize = config.model.quantize
    quantized = {each for each in linear if quantize and not each.requires_grad}

    def count(members: Iterable[nn.Parameter], fixed: float = 0) -> Weights:
        trainable = frozen = 0
        for each in members:
            if each.requires_grad:
                trainable += each.numel()
            elif quantize and each in quantized:
                fixed += each.numel() * QUANTIZED_BYTES[quantize]
            elif each in always_fp32:
                fixed += 4 * each.numel()
            elif each.is_floating_point():
                frozen += each.numel()
            else:
                fixed += each.nbytes
        return Weights(trainable=trainable, frozen=frozen, fixed_bytes=round(fixed))

    blocks = [set(block.parameters()) for block in repeated_blocks(model)]
    # A quantized layer is widened while it computes.
    widened = 4 * max((each.numel() for each in quantized), default=0)
    return ModelSize(
        whole=count(parameters.values(), widened + sum(buffer.nbytes for buffer in model.buffers())),
        block=max(map(count, blocks), key=lambda each: 2 * each.trainable + each.frozen, default=Weights()),
        outside_blocks=count(set(parameters.values()).difference(*blocks)),
        tensors=tuple(each.numel() for each in parameters.values() if each.requires_grad),
        has_blocks=bool(blocks),
        quantizable=0 if quantize else sum(each.numel() for each in linear),
    )


def held_bytes(model: nn.Module) -> int:
    """What the model takes of its process's own memory, or would take if it were not on the meta device."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    held = {
        each.untyped_storage() for each in tensors if each.layout == torch.strided and not is_mapped(each)
    }
    return sum(storage.nbytes() for storage in held)

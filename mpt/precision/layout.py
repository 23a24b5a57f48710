"""The channels_last memory layout for convolution weights. Activations follow the weights by themselves."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    convolutions = (each for each in model.modules() if isinstance(each, nn.Conv2d | nn.ConvTranspose2d))
    weights = (weight for each in convolutions for weight in each.parameters(recurse=False))
    return list(dict.fromkeys(weight for weight in weights if weight.ndim == 4))


def to_channels_last(model: nn.Module) -> None:
    """Convert the weights of 2-D convolutions, in place."""
    for weight in convolution_weights(model):
        # `contiguous` would leave a weight with one input channel as it is, and torch reads the strides.
        weight.data = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight.data)


@contextmanager
def trying_channels_last(model: nn.Module) -> Iterator[None]:
    before = [(weight, weight.data) for weight in convolution_weights(model)]
    try:
        to_channels_last(model)
        yield
    finally:
        for weight, data in before:
            weight.data = data

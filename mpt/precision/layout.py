"""The channels_last memory layout for convolution weights. Activations follow the weights by themselves."""

import torch
from torch import nn

from mpt.precision.probe import Probe, agreement

MIN_COSINE, MOST_LOSS_DIFFERENCE = 0.98, 0.01


def convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    convolutions = (each for each in model.modules() if isinstance(each, nn.Conv2d | nn.ConvTranspose2d))
    weights = (weight for each in convolutions for weight in each.parameters(recurse=False))
    return list(dict.fromkeys(weight for weight in weights if weight.ndim == 4))


def to_channels_last(model: nn.Module) -> None:
    """Convert the weights of 2-D convolutions, in place."""
    for weight in convolution_weights(model):
        # `contiguous` would leave a weight with one input channel as it is, and torch reads the strides.
        weight.data = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight.data)


def measure_channels_last(probe: Probe, precision: str) -> tuple[float, float] | None:
    """Return the seconds of a pass as the model is and in channels_last, unless that is unsafe."""
    if not (before := {weight: weight.data for weight in convolution_weights(probe.model)}):
        return None
    try:
        # Safety depends on the model's code, which no cache key can see, so it is checked every time.
        reference, seconds = probe.result(precision), probe.seconds(precision)
        to_channels_last(probe.model)
        found = agreement(reference, probe.result(precision))
        if (found.cosine or 0) < MIN_COSINE or (found.loss_difference or 0) > MOST_LOSS_DIFFERENCE:
            return None
        return seconds, probe.seconds(precision)
    except RuntimeError:
        return None
    finally:
        for weight, data in before.items():
            weight.data = data

"""Many parameters as views into one flat buffer."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

# In elements. cuBLAS picks its fastest kernels only for aligned operands.
ALIGNMENT = 64


class FlatLayout:
    """Where each parameter lies in a flat buffer.

    A view keeps its parameter's strides, so the weights, gradients and optimizer state of a
    channels_last parameter line up element by element. The padding between views stays zero.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.names = list(parameters)
        dense = [torch.empty_like(tensor, device="meta") for tensor in parameters.values()]
        self._forms = [(tensor.shape, tensor.stride()) for tensor in dense]
        padded = (-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in dense)
        self.offsets = list(accumulate(padded, initial=0))
        self.size = self.offsets[-1]

    def views(self, flat: Tensor) -> list[Tensor]:
        base = int(flat.storage_offset())
        return [
            flat.as_strided(shape, strides, base + offset)
            for (shape, strides), offset in zip(self._forms, self.offsets, strict=False)
        ]

    def named_views(self, flat: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, self.views(flat), strict=True))


@dataclass(frozen=True)
class FlatStorage:
    """The fp32 weights and gradients of a model, in one layout."""

    layout: FlatLayout
    weights: Tensor
    gradients: Tensor | None = None  # without it, each gradient is a tensor of its own

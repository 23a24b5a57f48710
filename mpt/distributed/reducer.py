"""The interface for summing a flat tensor over all workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpt.distributed.step_stats import StepStats

# BLAS counts elements in 32 bits.
_LONGEST_DOT = 1 << 30


@dataclass(frozen=True)
class BufferSizes:
    """How many elements a reducer carries at each sync."""

    payload: int  # flat gradients, or flat weights
    buffers: int  # the model's running statistics
    stats: int


@dataclass(frozen=True)
class Reduced:
    table: np.ndarray  # every worker's StepStats, by rank
    squares: float  # the sum of the squares of the summed payload, where it was asked for


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Read dense tensors once, for both the norm and the finite check."""
    if len(tensors) > 1 and not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(list(tensors))).square().sum()
    squares = []
    for tensor in tensors:
        size = tensor.numel()
        flat = tensor if tensor.ndim == 1 else tensor.as_strided((size,), (1,))
        for part in flat.split(_LONGEST_DOT) if size > _LONGEST_DOT else (flat,):
            squares.append(part.dot(part))
    return torch.stack(squares).sum() if squares else torch.zeros(())


class Reducer(ABC):
    """Sums over workers what the caller has written into `payload` and `buffers`, in fp32 and in place."""

    name: str
    payload: Tensor
    buffers: Tensor
    needs_retry = False  # a gradient came after its sum had started, so the step must be taken again

    @abstractmethod
    def reduce(self, stats: StepStats, *, with_norm: bool = False) -> Reduced:
        """Sum, and exchange the workers' statistics."""

    @abstractmethod
    def close(self) -> None: ...

    def divide_work(self, shares: Sequence[int]) -> None:  # noqa: B027
        """Divide the additions of the next sum in these proportions, if the workers do them themselves."""

    def mark_ready(self, index: int) -> None:  # noqa: B027
        """Note that parameter `index` has its last gradient of this step, so its sum may start."""

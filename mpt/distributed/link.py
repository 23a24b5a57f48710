"""What every way of summing over workers offers, and the trivial one: a worker on its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpt.distributed.post import Post

# BLAS counts elements in 32 bits.
_LONGEST_DOT = 1 << 30


@dataclass(frozen=True)
class Cargo:
    """The sizes of what a link carries at each sync."""

    payload: int  # flat gradients, or flat weights
    buffers: int  # the model's running statistics
    post: int


@dataclass(frozen=True)
class Summed:
    table: np.ndarray  # every worker's post, by rank
    squares: float  # of the summed payload, where asked for


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """One pass that serves as both the norm and the finite check."""
    squares = []
    for tensor in tensors:
        size = tensor.numel()
        flat = tensor if tensor.ndim == 1 else tensor.as_strided((size,), (1,))
        for part in flat.split(_LONGEST_DOT) if size > _LONGEST_DOT else (flat,):
            squares.append(part.dot(part))
    return torch.stack(squares).sum() if squares else torch.zeros(())


class Link:
    """Sums `payload` and `buffers` over workers, in fp32 and in place. This base has nobody to talk to.

    After `sum`, `payload[span]` holds the total, and this worker updates that part of the weights.
    The span is everything, except where workers share one copy of the weights.
    """

    name = "none"
    alone = True

    def __init__(self, payload: Tensor, buffers: Tensor) -> None:
        self.payload, self.buffers = payload, buffers
        self.span = slice(0, len(payload))

    def weights_like(self) -> Tensor:
        """Zeros for the flat weights, or for one kind of optimizer state."""
        return torch.zeros_like(self.payload)

    def deal(self, shares: Sequence[int]) -> None:
        """Divide the work of the next sum and update in these proportions, where it is divided at all."""

    def arrived(self, index: int) -> None:
        """Parameter `index` has its last gradient of this step, so its sum may start."""

    def spoiled(self) -> bool:
        """Whether a gradient came after its sum had started, so that the step must be taken again."""
        return False

    def sum(self, post: Post, measured: Sequence[Tensor] | None) -> Summed:
        """Sum, and swap posts. `measured` is what to take the squares of: the payload, unless alone."""
        squares = sum_of_squares(measured or ())
        if self.payload.is_cpu:
            return Summed(post.row[None], float(squares))
        row = self.payload.new_empty(len(post.row) + 1)
        post.write(row[:-1])
        row[-1].copy_(squares, non_blocking=True)
        values = row.cpu().double().numpy()
        return Summed(values[None, :-1], float(values[-1]))

    def release(self) -> None:
        """Wait until every part of the weights is updated."""

    def close(self) -> None:
        pass

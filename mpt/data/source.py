"""What the trainer sees of any data: samples by index, collated."""

import itertools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mpt import cache
from mpt.data.batches import leaves


class Source(ABC):
    size: int | None = None  # None for a stream, whose indices are positions
    lengths: np.ndarray | None = None  # tokens in each sample, where they vary
    tokens_per_sample: int | None = None  # where they don't
    class_indices: np.ndarray | None = None  # of each sample, where a fetch to learn them would be costly
    in_memory: bool = False  # a fetch costs less than handing its batch from one process to another

    @abstractmethod
    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        """One batch, on the CPU. The same arguments give the same batch, in any process."""

    @abstractmethod
    def digest(self) -> str | None:
        """A cheap mark of the content, or None where the content cannot be had twice."""

    def one_pass(self, batch_size: int, rank: int, world_size: int) -> Iterator[tuple[Any, int]]:
        """This worker's batches, each with its sample count. Over all workers, every sample comes once."""
        assert self.size is not None
        # Neighbours in length need the least padding.
        order = np.arange(self.size) if self.lengths is None else np.argsort(-self.lengths, kind="stable")
        own = order[rank::world_size]
        for start in range(0, len(own), batch_size):
            indices = own[start : start + batch_size]
            yield self.fetch(indices, 0), len(indices)


class Subset(Source):
    def __init__(self, whole: Source, indices: np.ndarray) -> None:
        self.whole = whole
        self.indices = indices
        self.size = len(indices)
        self.lengths = None if whole.lengths is None else whole.lengths[indices]
        self.class_indices = None if whole.class_indices is None else whole.class_indices[indices]
        self.tokens_per_sample = whole.tokens_per_sample
        self.in_memory = whole.in_memory

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        return self.whole.fetch(self.indices[indices], epoch)

    def digest(self) -> str | None:
        return self.whole.digest()


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` indices, evenly spaced."""
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)


def rough_digest(samples: Any) -> str:
    """A digest that survives what differs between hosts: rounding in the last bits, and paths in strings."""
    marks: list[object] = []
    for leaf in itertools.islice(leaves(samples), 10_000):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.astype(np.float64))
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
            marks.append([tuple(leaf.shape), f"{leaf.detach().double().abs().mean().item():.4g}"])
        elif isinstance(leaf, numbers.Real):
            marks.append(f"{float(leaf):.4g}")
    return cache.digest(marks)

"""What the trainer sees of any data: samples by index, collated."""

import itertools
import numbers
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt import cache
from mpt.data.batches import leaves
from mpt.object_state import ObjectState, restored


class Part(NamedTuple):
    """The samples that one entry of a list of sources gives."""

    name: str | None
    start: int
    stop: int


class Source(ABC):
    parts: Sequence[Part] = ()  # where the config lists or names its sources
    size: int | None = None  # None for a stream, whose indices are positions
    lengths: np.ndarray | None = None  # tokens in each sample, where they vary
    tokens_per_sample: int | None = None  # where they don't
    picture_pixels: np.ndarray | None = None  # in each sample, where text comes with pictures
    class_indices: np.ndarray | None = None  # of each sample, where a fetch to learn them would be costly
    listed_files: Mapping[str, Sequence[str]] = {}  # images that the run's records name, by source's key
    in_memory: bool = False  # a fetch costs less than handing its batch from one process to another

    @abstractmethod
    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        """One batch, on the CPU. The same arguments give the same batch, in any process."""

    @abstractmethod
    def digest(self) -> str | None:
        """A cheap mark of the content, or None where the content cannot be had twice."""

    def marks(self) -> np.ndarray | None:
        """Return a 64-bit hash of each sample's input, by which its copies are known, if that is cheap."""
        return None

    def find_marks(self) -> np.ndarray | None:
        """Return the hashes that `marks` gives, even if every sample must be read for them."""
        return self.marks()

    def counted_tokens(self) -> int | None:
        """Return how many tokens of all samples count in the loss, if that is known."""
        return None

    def preserved(self, model: torch.nn.Module | None = None) -> AbstractContextManager[ObjectState]:
        """Undo what the fetches inside do to a user's data set. Any `model` that it holds is left alone."""
        return restored({})

    def moving_state(self) -> list[str]:
        """The names of what changes in a user's data set each time that a sample is read."""
        return []

    def suits_loaders(self) -> bool:
        """False where a loader process, with its copy of the data set, might give other samples."""
        return True

    def places_in_pass(self, batch_size: int, rank: int, world_size: int) -> Iterator[int]:
        """The index of each sample that `one_pass` gives this worker, in turn."""
        return iter(self._dealt(rank, world_size).tolist())

    def _dealt(self, rank: int, world_size: int) -> np.ndarray:
        assert self.size is not None
        # Neighbours in length need the least padding.
        order = np.arange(self.size) if self.lengths is None else np.argsort(-self.lengths, kind="stable")
        return order[rank::world_size]

    def by_part(self) -> list[tuple[str | None, int, "Source"]]:
        """Return the name, first index and samples of each part that validation scores apart."""
        if len(self.parts) < 2 or not any(part.name for part in self.parts):
            return [(self.parts[0].name if len(self.parts) == 1 else None, 0, self)]
        return [(name, start, Subset(self, np.arange(start, stop))) for name, start, stop in self.parts]

    def for_training(self) -> "Source":
        """The same samples with their augmentation, which validation goes without."""
        return self

    def has_lengths(self) -> bool:
        return self.size is not None and (self.lengths is not None or self.tokens_per_sample is not None)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        """The tokens in each of these samples, for a source that `has_lengths`."""
        if self.lengths is None:
            return np.full(len(indices), self.tokens_per_sample, np.int64)
        return self.lengths[indices].astype(np.int64)

    def one_pass(
        self, batch_size: int, rank: int, world_size: int, most_tokens: int | None = None
    ) -> Iterator[tuple[Any, int]]:
        """This worker's batches, each with its sample count. Over all workers, every sample comes once."""
        for indices in self.indices_in_pass(batch_size, rank, world_size, most_tokens):
            yield self.fetch(indices, 0), len(indices)

    def indices_in_pass(
        self, batch_size: int, rank: int, world_size: int, most_tokens: int | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the samples of each batch of `one_pass`.

        A batch of several samples has at most `most_tokens` with its padding, where lengths are known.
        """
        own = self._dealt(rank, world_size)
        most_tokens = most_tokens if most_tokens and self.has_lengths() else None
        while len(own):
            indices = own[:batch_size]
            if most_tokens:
                padded = np.maximum.accumulate(self.lengths_of(indices)) * np.arange(1, len(indices) + 1)
                indices = indices[: max(1, (padded <= most_tokens).sum())]
            own = own[len(indices) :]
            yield indices


class Subset(Source):
    def __init__(self, whole: Source, indices: np.ndarray) -> None:
        self.whole = whole
        self.indices = indices
        self.size = len(indices)
        self.lengths = None if whole.lengths is None else whole.lengths[indices]
        self.picture_pixels = None if whole.picture_pixels is None else whole.picture_pixels[indices]
        self.class_indices = None if whole.class_indices is None else whole.class_indices[indices]
        self.tokens_per_sample = whole.tokens_per_sample
        self.in_memory = whole.in_memory

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        return self.whole.fetch(self.indices[indices], epoch)

    def digest(self) -> str | None:
        return self.whole.digest()

    def indices_checksum(self) -> int:
        """A checkpoint keeps this for its validation samples, to show later whether the split has moved."""
        return zlib.crc32(self.indices.data)

    def marks(self) -> np.ndarray | None:
        return None if (marks := self.whole.marks()) is None else marks[self.indices]

    def preserved(self, model: torch.nn.Module | None = None) -> AbstractContextManager[ObjectState]:
        return self.whole.preserved(model)

    def moving_state(self) -> list[str]:
        return self.whole.moving_state()

    def suits_loaders(self) -> bool:
        return self.whole.suits_loaders()

    def has_lengths(self) -> bool:
        return self.whole.has_lengths()

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        return self.whole.lengths_of(self.indices[indices])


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

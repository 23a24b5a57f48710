"""Users' map-style datasets."""

import contextlib
import io
import socket
import subprocess
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from mpt.data.batches import map_tensors
from mpt.data.datasets.collate import Collate, stack
from mpt.data.datasets.sample_marks import holds_its_samples, mark_samples
from mpt.data.seeding import RandomState, borrowed_generators, seed_from
from mpt.data.source import Source, rough_digest, spread
from mpt.object_state import ObjectState, restored

# Unlike a file, these cannot be opened again, so a fork would share them. Seekable files are not opaque.
CONNECTIONS = (socket.socket, subprocess.Popen, io.IOBase)


class DatasetSource(Source):
    """A sample's random draws depend on (seed, epoch, index) alone, whichever worker loads it."""

    def __init__(self, dataset: Any, collate: Collate, seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.size = len(dataset)
        self._draws = False

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        wanted = indices.tolist()
        return collate_seeded(self.collate, self._samples(wanted, epoch), self.seed, epoch, wanted[0])

    def digest(self) -> str | None:
        if isinstance(self.dataset, Rows):
            return self.dataset.source.digest()
        wanted = spread(len(self.dataset), 4).tolist()
        with self.preserved():
            first, second = (rough_digest(self._samples(wanted, 0)) for _ in range(2))
        return first if first == second else None

    def marks(self) -> np.ndarray | None:
        return self._sample_marks if holds_its_samples(self.dataset) else None

    def find_marks(self) -> np.ndarray | None:
        return self._sample_marks

    @cached_property
    def _sample_marks(self) -> np.ndarray | None:
        if holds_its_samples(self.dataset):
            return mark_samples(self.dataset)
        with self.preserved() as state:
            if set(moving := self.moving_state()) - set(state.generators):
                return None  # a sample then does not follow from its index
            return mark_samples(self.dataset, self.seed, state if moving else None)

    def preserved(self, model: nn.Module | None = None) -> contextlib.AbstractContextManager[ObjectState]:
        first, later = self._changes
        return restored(self._objects if first or later else {}, apart_from=model)

    def moving_state(self) -> list[str]:
        return self._changes[1]

    def suits_loaders(self) -> bool:
        held = ObjectState(self._objects).opaque.values()
        return not (self.moving_state() or any(isinstance(each, CONNECTIONS) for each in held))

    @property
    def _objects(self) -> dict[str, object]:
        return {"dataset": self.dataset, "collate": self.collate}

    @cached_property
    def _changes(self) -> tuple[list[str], list[str]]:
        """What a first fetch changes in the data set, such as a cache, and what its repetition changes."""
        with restored(self._objects) as before:
            states = [before]
            for _ in range(2):
                samples = self._samples(spread(len(self.dataset), 2).tolist(), 0)
                with contextlib.suppress(Exception):  # it may want more samples; a real fetch will tell
                    collate_seeded(self.collate, samples, self.seed)
                states.append(ObjectState(self._objects))
        return states[1].changes_since(states[0]), states[2].changes_since(states[1])

    def has_lengths(self) -> bool:
        return super().has_lengths() or self._seen_lengths is not None

    def lengths_of(self, indices: np.ndarray) -> np.ndarray:
        """A sample is loaded for its length the first time that it is asked about."""
        if super().has_lengths() or (seen := self._seen_lengths) is None:
            return super().lengths_of(indices)
        if new := indices[seen[indices] == 0].tolist():
            seen[new] = [max(1, len(sample["input_ids"])) for sample in self._samples(new, 0)]
        return seen[indices].astype(np.int64)

    @cached_property
    def _seen_lengths(self) -> np.ndarray | None:
        """0 for a sample that has not been loaded; None unless the samples are tokenized."""
        if self.moving_state():  # a look at a sample's length would change the data
            return None
        with self.preserved():
            first = self._samples([0], 0)[0]
        tokenized = isinstance(first, Mapping) and np.ndim(first.get("input_ids", 0)) == 1
        return np.zeros(len(self.dataset), np.int32) if tokenized else None

    def _samples(self, indices: list[int], epoch: int) -> list[Any]:
        before = RandomState.capture()
        # Until a dataset is seen to draw, it needs no seeding and may load a whole batch in one call.
        if not self._draws:
            load_all = getattr(self.dataset, "__getitems__", None)
            samples = load_all(indices) if load_all else [self.dataset[index] for index in indices]
            if before.is_current():
                return samples
            self._draws = True
        samples = []
        for index in indices:
            seed_from(self.seed, epoch, index)
            samples.append(self.dataset[index])
        before.restore()
        return samples


def collate_seeded(collate: Collate, samples: list[Any], *key: int) -> Any:
    """None stands for a batch with no samples. A pass may hold only unreadable ones, which are None."""
    if collate is stack:
        return stack(samples)
    if all(sample is None for sample in samples):
        return None
    with borrowed_generators():
        seed_from("collate", *key)
        return collate(samples)


class Rows:
    """A source's samples one at a time, for a user's collate or sample_weights function."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return self.source.size or 0

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        sample = map_tensors(lambda tensor: tensor[0], self.source.fetch(np.array([index]), 0))
        return tuple(sample) if isinstance(sample, list) else sample

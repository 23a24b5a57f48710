"""Users' iterable datasets. Every worker reads the same stream, and keeps the positions dealt to it."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mpt.data.datasets.collate import Collate
from mpt.data.datasets.map_style import collate_seeded
from mpt.data.seeding import RandomState, borrowed_generators, seed_from
from mpt.data.source import Source, rough_digest
from mpt.errors import InputError
from mpt.object_state import restored


class Reader:
    """Samples in order, with generators of their own: a position has one sample, however it is reached."""

    def __init__(self, samples: Iterator[Any], keep: int) -> None:
        self.samples = samples
        self.recent: deque[Any] = deque(maxlen=keep)
        self.position = 0
        self.process = os.getpid()
        self._random: RandomState | None = None

    def advance(self, count: int) -> int:
        """Read up to `count` samples into `recent`, and say how many there were."""
        start = self.position
        with borrowed_generators():
            if self._random is not None:
                self._random.restore()
            for sample in itertools.islice(self.samples, count):
                self.recent.append(sample)
                self.position += 1
            self._random = RandomState.capture()
        return self.position - start


class StreamSource(Source):
    def __init__(self, dataset: Iterable[Any], collate: Collate, seed: int, keep: int) -> None:
        """The last `keep` samples can be fetched again for free; earlier ones by reading from the start."""
        self.dataset = dataset
        self.collate = collate
        self.seed = seed
        self.keep = keep
        self._reader: Reader | None = None

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        wanted = indices.tolist()
        first, end = min(wanted), max(wanted) + 1
        reader = self._reader
        # A forked loader must not read on through files whose offsets it shares with its parent.
        if reader is None or reader.process != os.getpid() or first < reader.position - len(reader.recent):
            reader = self._reader = Reader(self._endless(), self.keep)
        if end - first > (reader.recent.maxlen or 0):
            reader.recent = deque(reader.recent, maxlen=end - first)
        if end > reader.position:
            reader.advance(end - reader.position)
        samples = [reader.recent[index - reader.position] for index in wanted]
        return collate_seeded(self.collate, samples, self.seed, 0, wanted[0])

    def digest(self) -> str:
        reader = Reader(self._endless(), 4)
        with restored({"dataset": self.dataset}):
            reader.advance(4)
            reader.samples = iter(())  # closes the user's iterator
        return rough_digest(list(reader.recent))

    def one_pass(
        self, batch_size: int, rank: int, world_size: int, most_tokens: int | None = None
    ) -> Iterator[tuple[Any, int]]:
        reader = Reader(self._lap(0), batch_size)
        for number in itertools.count():
            reader.recent.clear()
            if not (count := reader.advance(batch_size)):
                return
            if number % world_size == rank:
                yield collate_seeded(self.collate, list(reader.recent), self.seed, 0, number), count

    def places_in_pass(self, batch_size: int, rank: int, world_size: int) -> Iterator[int]:
        return (place for place in itertools.count() if place // batch_size % world_size == rank)

    def _lap(self, lap: int) -> Iterator[Any]:
        seed_from("stream", self.seed, lap)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(lap)
        yield from self.dataset

    def _endless(self) -> Iterator[Any]:
        for lap in itertools.count():
            empty = True
            for sample in self._lap(lap):
                empty = False
                yield sample
            if empty:
                raise InputError(
                    "the stream gave no samples. Its __iter__ must start from the beginning at each call."
                )

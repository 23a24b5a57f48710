"""Users' map-style datasets."""

from typing import Any

import numpy as np

from mpt.data.batches import map_tensors
from mpt.data.collate import Collate, stack
from mpt.data.seeding import RandomState, borrowed_generators, seed_from
from mpt.data.source import Source, rough_digest, spread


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
        first, second = (rough_digest(self._samples(wanted, 0)) for _ in range(2))
        return first if first == second else None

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
    if collate is stack:
        return stack(samples)
    with borrowed_generators():
        seed_from("collate", *key)
        return collate(samples)


class Rows:
    """A source's samples one at a time, for a user's collate function."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return self.source.size or 0

    def __getitem__(self, index: int) -> Any:
        sample = map_tensors(lambda tensor: tensor[0], self.source.fetch(np.array([index]), 0))
        return tuple(sample) if isinstance(sample, list) else sample

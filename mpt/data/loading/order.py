"""Which samples make each batch: a pure function of the seed and the step."""

from collections.abc import Sequence

import numpy as np
import torch


class Mixture:
    """Sources that lie in a row, each of which gives its weight's share of every epoch.

    A source goes through all its samples before it repeats one, and takes up where the last epoch left off.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self.sizes = list(sizes)
        shares = np.where(sizes, np.divide(weights, max(weights)), 0)
        exact = shares / shares.sum() * sum(sizes)
        counts = np.maximum(np.floor(exact), shares > 0).astype(np.int64)
        while missing := sum(sizes) - counts.sum():  # by the largest remainder, and at least one of each
            at = np.argmax(exact - counts if missing > 0 else np.where(counts > 1, counts - exact, -np.inf))
            counts[at] += np.sign(missing)
        self.counts: list[int] = counts.tolist()

    def arrange(self, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        """Return an epoch's samples. Each source's are spread evenly, so a short run has the shares too."""
        samples, times, start = [], [], 0
        for number, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            if count:
                first, skipped = divmod(epoch * count, size)
                laps = [
                    _random(seed, number, lap, 1).permutation(size) if shuffle else np.arange(size)
                    for lap in range(first, first + -(-(skipped + count) // size))
                ]
                samples.append(start + np.concatenate(laps)[skipped : skipped + count])
                offsets = _random(seed, number, epoch, 2).random_sample(count) if shuffle else 0.5
                times.append((np.arange(count) + offsets) / count)
            start += size
        return np.concatenate(samples)[np.argsort(np.concatenate(times), kind="stable")]


Draws = np.ndarray | Mixture  # a weight for each sample, or for each source


def _random(*key: int) -> np.random.RandomState:
    # numpy freezes RandomState's stream, not Generator's, and hosts and resumes must agree on it.
    return np.random.RandomState(np.random.SeedSequence(key).generate_state(4))


class SampleOrder:
    """The batches of a run, numbered by step. It knows nothing of workers, so any of them can resume it.

    `size` is None for a stream, whose indices are positions in it. A last batch under `minimum`
    samples joins the batch before it. With `weights`, an epoch is `size` draws.
    """

    def __init__(
        self,
        size: int | None,
        batch_size: int,
        *,
        seed: int,
        shuffle: bool,
        drop_last: bool,
        minimum: int = 1,
        weights: Draws | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._seed, self._shuffle = seed, shuffle
        self._mixture = weights if isinstance(weights, Mixture) else None
        self._cumulative = np.cumsum(weights / weights.max()) if isinstance(weights, np.ndarray) else None
        self._epoch = -1
        self._indices = np.empty(0, dtype=np.int64)
        self._size = size or 0
        self.steps_per_epoch: int | None = None
        self._kept = 0
        if size is not None:
            whole, rest = divmod(size, batch_size)
            self._kept = size - rest if drop_last else size
            self.steps_per_epoch = whole + (not drop_last and rest >= minimum)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def augmentation_key(self, step: int) -> int:
        """The `epoch` to fetch a batch with. A sample drawn again within an epoch is to be augmented anew."""
        return self.epoch(step) if self._cumulative is None and self._mixture is None else step

    def epoch_end(self, step: int) -> int | None:
        """The step at which the epoch that holds batch `step` is done."""
        return (self.epoch(step) + 1) * self.steps_per_epoch if self.steps_per_epoch else None

    def batch(self, step: int) -> np.ndarray:
        if not self.steps_per_epoch:
            return np.arange(step * self.batch_size, (step + 1) * self.batch_size)
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, self._arrange(epoch)
        start = number * self.batch_size
        return self._indices[
            start : self._kept if number == self.steps_per_epoch - 1 else start + self.batch_size
        ]

    def _arrange(self, epoch: int) -> np.ndarray:
        if self._mixture is not None:
            return self._mixture.arrange(self._seed, epoch, self._shuffle)
        if not self._shuffle:
            return np.arange(self._size)
        if self._cumulative is None:
            return _random(self._seed, epoch).permutation(self._size)
        seeds = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
        # The draws of torch's WeightedRandomSampler, without its limit of 2**24 samples.
        generator = torch.Generator().manual_seed(int(seeds[0]))
        points = torch.rand(self._size, dtype=torch.float64, generator=generator, device="cpu").numpy()
        return np.searchsorted(self._cumulative, points * self._cumulative[-1], side="right")

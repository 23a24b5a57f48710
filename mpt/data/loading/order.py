"""Which samples make each batch: a pure function of the seed and the step."""

import numpy as np
import torch


class SampleOrder:
    """The batches of a run, numbered by step. It knows nothing of workers, so any of them can resume it.

    `size` is None for a stream, whose indices are positions in it. A last batch under `minimum`
    samples joins the batch before it. With `weights`, an epoch is `size` draws with replacement.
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
        weights: np.ndarray | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._seed, self._shuffle = seed, shuffle
        self._cumulative = None if weights is None else np.cumsum(weights / weights.max())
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
        return self.epoch(step) if self._cumulative is None else step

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
        if not self._shuffle:
            return np.arange(self._size)
        seeds = np.random.SeedSequence([self._seed, epoch]).generate_state(4)
        if self._cumulative is None:
            # numpy freezes RandomState's stream, not Generator's, and hosts and resumes must agree on it.
            return np.random.RandomState(seeds).permutation(self._size)
        # The draws of torch's WeightedRandomSampler, without its limit of 2**24 samples.
        generator = torch.Generator().manual_seed(int(seeds[0]))
        points = torch.rand(self._size, dtype=torch.float64, generator=generator, device="cpu").numpy()
        return np.searchsorted(self._cumulative, points * self._cumulative[-1], side="right")

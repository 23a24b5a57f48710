"""Micro-batches that are sized by their tokens, for text of uneven length."""

from dataclasses import dataclass

import numpy as np

from mpt import cache
from mpt.balance.samples import joined_passes, padded_passes
from mpt.data.source import Source
from mpt.runs.events import Note


class PassSizeSearch:
    """Learns from a CPU worker's real steps how many tokens a pass should hold, by doubling while that pays.

    The size is remembered under `key`, so that later runs of the job start with it, and round alike.
    """

    FIRST_TOKENS = 1024
    STEPS_A_SIZE = 2  # the first pays for fresh memory, and other load only ever slows a step
    WORTH_TAKING, WORTH_DOUBLING = 1.03, 1.10  # a doubling gains about half of what the one before it did

    def __init__(self, key: str, most: int | None) -> None:
        self.is_done = False
        self._key, self._most = key, most
        self._rates: list[float] = []
        self._smaller: tuple[int, float] | None = None  # the size before, and its tokens a second

    @staticmethod
    def remembered(key: str) -> int | None:
        tokens = cache.recall("pass-tokens", key)
        return tokens if isinstance(tokens, int) else None

    def next_size(self, size: int, tokens: int, seconds: float) -> int:
        """Take a step of so many tokens in passes of `size`, and return the size for the next step."""
        if tokens <= size and not self._smaller:  # a larger size would change nothing
            return size
        self._rates.append(tokens / seconds)
        if len(self._rates) < self.STEPS_A_SIZE:
            return size
        rate, self._rates = max(self._rates), []
        smaller, before = self._smaller or (size, 0.0)
        larger = min(2 * size, self._most or 2 * size)
        if rate >= self.WORTH_DOUBLING * before and tokens > size and larger > size:
            self._smaller = size, rate
            return larger
        best, self.is_done = size if rate >= self.WORTH_TAKING * before else smaller, True
        cache.remember("pass-tokens", self._key, best)
        return best


@dataclass
class TokenBudget:
    source: Source
    tokens: int  # the most in one pass, padding included. It shrinks when memory runs out
    joined: bool  # the task computes no padding
    search: PassSizeSearch | None = None

    def learn(self, indices: np.ndarray, seconds: float) -> None:
        """Take the time that a step's passes over these samples took."""
        if self.search and not self.search.is_done:
            self.tokens = self.search.next_size(
                self.tokens, int(self.source.lengths_of(indices).sum()), seconds
            )

    def cut(self, indices: np.ndarray, samples: int | None, minimum: int) -> list[np.ndarray]:
        """Micro-batches within the budget, and of `minimum` to `samples` samples."""
        lengths = self.source.lengths_of(indices)
        if self.joined and minimum == 1:
            return [indices[own] for own in joined_passes(lengths, self.tokens, samples)]
        return [indices[own] for own in padded_passes(lengths, self.tokens, samples, minimum)]

    def shrink(self, failed: np.ndarray, minimum: int, rank: int) -> Note | None:
        """Halve the budget after a pass over these samples ran out of memory, unless that cannot help."""
        if len(failed) < 2 * minimum:
            return None
        lengths = self.source.lengths_of(failed)
        tokens = int(lengths.sum() if self.joined else len(lengths) * lengths.max())
        self.tokens, self.search = max(1, min(tokens, self.tokens) // 2), None
        message = (
            f"Rank {rank} ran out of memory on {tokens:,} tokens in one pass, and now takes {self.tokens:,} "
            "at a time. The batch is the same. Set train.micro_batch_tokens to start there."
        )
        return Note(severity="warning", code="out-of-memory", rank=rank, message=message)

"""Micro-batches that are sized by their tokens, for text of uneven length."""

from dataclasses import dataclass

import numpy as np

from mpt.balance.samples import joined_passes, padded_passes
from mpt.data.source import Source
from mpt.runs.events import Note


@dataclass
class TokenBudget:
    source: Source
    tokens: int  # the most in one pass, padding included. It shrinks when memory runs out
    joined: bool  # the task computes no padding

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
        self.tokens = max(1, min(tokens, self.tokens) // 2)
        message = (
            f"Rank {rank} ran out of memory on {tokens:,} tokens in one pass, and now takes {self.tokens:,} "
            "at a time. The batch is the same. Set train.micro_batch_tokens to start there."
        )
        return Note(severity="warning", code="out-of-memory", rank=rank, message=message)

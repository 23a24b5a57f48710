"""Batches of cached tokens, padded on the right to their longest sample."""

from typing import Any

import numpy as np
import torch

from mpt import cache
from mpt.data.batches import IGNORE
from mpt.data.source import Source
from mpt.data.text.token_cache import Tokens


class CachedText(Source):
    """Samples that are runs of a store's tokens.

    With `named`, a batch is Hugging Face's mapping, whose labels the model shifts. Otherwise it is
    (input, target), where a language model's target is the input one token later.
    """

    in_memory = True

    def __init__(self, store: Tokens, pad_id: int, named: bool, classes: np.ndarray | None = None) -> None:
        self.store = store
        self.pad_id = pad_id
        self.named = named
        self.classes = classes  # the class index of each of the store's labels
        self.shift = int(not named and classes is None)

    def digest(self) -> str:
        summary = self.store.summary
        return cache.digest([summary.checksum, summary.tokens, list(summary.labels), self.tokens_per_sample])

    def counted_tokens(self) -> int | None:
        summary = self.store.summary
        return None if self.classes is not None else summary.counted or summary.tokens - summary.samples

    def _batch(self, starts: np.ndarray, ends: np.ndarray, labels: np.ndarray | None = None) -> Any:
        """Return a row for each run of tokens. Without `labels`, its tokens are its labels."""
        positions = starts[:, None] + np.arange((ends - starts).max())
        real = positions < ends[:, None]
        positions = self._in_store(np.where(real, positions, 0))
        tokens = self.store.tokens[positions].astype(np.int64)
        if labels is None:
            counted = real & self.store.counted[positions] if len(self.store.counted) else real
            labels = np.where(counted, tokens, IGNORE)
        inputs = np.where(real, tokens, self.pad_id)
        if self.named:
            arrays = {"input_ids": inputs, "attention_mask": real.astype(np.int64), "labels": labels}
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.shift:
            inputs, labels = inputs[:, :-1].copy(), labels[:, 1:].copy()
        return [torch.from_numpy(inputs), torch.from_numpy(labels)]

    def _in_store(self, positions: np.ndarray) -> np.ndarray:
        return positions


class TokenSource(CachedText):
    """One sample for each record."""

    def __init__(self, store: Tokens, pad_id: int, named: bool, classes: np.ndarray | None = None) -> None:
        super().__init__(store, pad_id, named, classes)
        # In place, as there may be tens of millions. Ends past 32 bits wrap, and their differences hold.
        self.lengths = store.ends.astype(np.int32)
        np.subtract(self.lengths[1:], store.ends[:-1], out=self.lengths[1:], casting="unsafe")
        self.lengths -= self.shift
        self.size = len(self.lengths)

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        indices, ends = indices.astype(np.int64), self.store.ends
        labels = None if self.classes is None else self.classes[self.store.labels[indices]]
        return self._batch(np.where(indices > 0, ends[indices - 1], 0), ends[indices], labels)

    def marks(self) -> np.ndarray:
        return self.store.marks

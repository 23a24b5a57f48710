"""Batches of cached tokens, padded on the right to their longest sample."""

from typing import Any

import numpy as np
import torch

from mpt import cache
from mpt.data.batches import IGNORE
from mpt.data.source import Source
from mpt.data.text.token_cache import Tokens


class TokenSource(Source):
    """One sample for each record, or with `window`, all tokens joined and cut to that length.

    With `named`, a batch is Hugging Face's mapping, whose labels the model shifts. Otherwise it is
    (input, target), where a language model's target is the input one token later. With `apart`, a
    window gives a row for each record, or part of one, that lies in it.
    """

    in_memory = True

    def __init__(
        self,
        store: Tokens,
        *,
        pad_id: int,
        named: bool,
        window: int | None,
        classes: np.ndarray | None,
        apart: bool = False,
    ) -> None:
        self._apart = apart
        self.store = store
        self.pad_id = pad_id
        self.named = named
        self.classes = classes  # the class index of each of the store's labels
        self.shift = int(not named and classes is None)
        self.tokens_per_sample = window
        if window is None:
            # In place, as there may be tens of millions. Ends past 32 bits wrap, and their differences hold.
            self.lengths = store.ends.astype(np.int32)
            np.subtract(self.lengths[1:], store.ends[:-1], out=self.lengths[1:], casting="unsafe")
            self.lengths -= self.shift
            self.size = len(self.lengths)
        else:
            self.size = -(-(store.summary.tokens - 1) // window)

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        starts, ends = self._bounds(indices.astype(np.int64))
        if self._apart:
            starts, ends = self._cut_at_records(starts, ends)
        positions = starts[:, None] + np.arange((ends - starts).max())
        real = positions < ends[:, None]
        positions = np.where(real, positions, 0)
        tokens = self.store.tokens[positions].astype(np.int64)
        if self.classes is not None:
            labels = self.classes[self.store.labels[indices]]
        else:
            counted = real & self.store.counted[positions] if len(self.store.counted) else real
            labels = np.where(counted, tokens, IGNORE)
        inputs = np.where(real, tokens, self.pad_id)
        if self.named:
            arrays = {"input_ids": inputs, "attention_mask": real.astype(np.int64), "labels": labels}
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.shift:
            inputs, labels = inputs[:, :-1].copy(), labels[:, 1:].copy()
        return [torch.from_numpy(inputs), torch.from_numpy(labels)]

    def digest(self) -> str:
        summary = self.store.summary
        return cache.digest([summary.checksum, summary.tokens, list(summary.labels), self.tokens_per_sample])

    def marks(self) -> np.ndarray | None:
        return self.store.marks if self.tokens_per_sample is None else None

    def counted_tokens(self) -> int | None:
        summary = self.store.summary
        return None if self.classes is not None else summary.counted or summary.tokens - summary.samples

    def _cut_at_records(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joins = self.store.ends
        cuts = [
            np.r_[start, joins[joins.searchsorted(start, "right") : joins.searchsorted(end)], end]
            for start, end in zip(starts, ends, strict=True)
        ]
        return np.concatenate([each[:-1] for each in cuts]), np.concatenate([each[1:] for each in cuts])

    def _bounds(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.tokens_per_sample is None:
            return np.where(indices > 0, self.store.ends[indices - 1], 0), self.store.ends[indices]
        starts = indices * self.tokens_per_sample
        return starts, np.minimum(starts + self.tokens_per_sample + self.shift, self.store.summary.tokens)

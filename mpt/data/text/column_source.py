"""Records of several token sequences each, such as a prompt and its answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpt.data.source import Source
from mpt.data.text.token_cache import Tokens
from mpt.data.text.token_source import TokenSource


class ColumnSource(Source):
    """A batch maps each column's name to its `input_ids`, `attention_mask` and `labels`, padded apart."""

    in_memory = True

    def __init__(self, store: Tokens, columns: Sequence[str], pad_id: int) -> None:
        self._sequences = TokenSource(store, pad_id, named=True)
        self._columns = tuple(columns)
        assert self._sequences.lengths is not None
        self.lengths = self._sequences.lengths.reshape(-1, len(columns)).sum(1, dtype=np.int32)
        self.size = len(self.lengths)

    def fetch(self, indices: np.ndarray, epoch: int) -> dict[str, Any]:
        first = indices.astype(np.int64) * len(self._columns)
        return {name: self._sequences.fetch(first + at, epoch) for at, name in enumerate(self._columns)}

    def fetch_stacked(self, indices: np.ndarray) -> dict[str, Any]:
        """All columns padded to one length, as tensors of (records, columns, tokens)."""
        count = len(self._columns)
        batch = self._sequences.fetch((indices[:, None] * count + np.arange(count)).reshape(-1), 0)
        return {name: tensor.unflatten(0, (-1, count)) for name, tensor in batch.items()}

    def digest(self) -> str:
        return self._sequences.digest()

    def marks(self) -> np.ndarray:
        columns = self._sequences.store.marks.reshape(-1, len(self._columns))
        return columns @ np.arange(1, 2 * len(self._columns), 2, dtype=np.uint64)

    def counted_tokens(self) -> int | None:
        return self._sequences.store.summary.counted or None

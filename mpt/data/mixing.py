"""Several sources as one: their samples in a row, and each source's share of the training."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt import cache
from mpt.data.batches import IGNORE, outline
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.runs.events import Note


class Concatenation(Source):
    """The samples of each source after those of the one before. It copies none of them."""

    def __init__(self, sources: Sequence[Source], pad_id: int) -> None:
        self._sources, self._pad_id = list(sources), pad_id
        self._starts = np.cumsum([0, *(source.size or 0 for source in sources)])
        self.size = int(self._starts[-1])
        self.in_memory = all(source.in_memory for source in sources)
        self.has_windows = any(source.tokens_per_sample for source in sources)
        if len(windows := {source.tokens_per_sample for source in sources}) == 1:
            self.tokens_per_sample = windows.pop()
        if self.tokens_per_sample is None and all(source.has_lengths() for source in sources):
            self.lengths = _joined(
                [
                    np.full(s.size or 0, s.tokens_per_sample, np.int32) if s.lengths is None else s.lengths
                    for s in sources
                ]
            )
        if any(source.picture_pixels is not None for source in sources):
            self.picture_pixels = _joined(
                [
                    np.zeros(s.size or 0, np.int64) if s.picture_pixels is None else s.picture_pixels
                    for s in sources
                ]
            )
        self.class_indices = _joined([source.class_indices for source in sources])

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1), len(indices)]
        runs = [(owners[start], indices[start:end]) for start, end in itertools.pairwise(cuts)]
        batches = [self._sources[at].fetch(run - self._starts[at], epoch) for at, run in runs]
        return batches[0] if len(batches) == 1 else join_batches(batches, self._pad_id, self.has_lengths())

    def check(self, keys: Sequence[str]) -> None:
        """Raise unless the samples of all sources, which have these config keys, can share a batch."""
        for key, start in zip(keys[1:], self._starts[1:], strict=False):
            try:
                self.fetch(np.array([0, start]), 0)
            except ValueError as error:
                raise InputError(
                    f"{key}: its samples cannot share a batch with those of {keys[0]}: {error}."
                ) from None

    def digest(self) -> str:
        return cache.digest([source.digest() for source in self._sources])

    def for_training(self) -> Source:
        whole = copy.copy(self)
        whole._sources = [source.for_training() for source in self._sources]
        return whole


def join_batches(batches: list[Any], pad_id: int, has_tokens: bool = True, name: str | int = "") -> Any:
    """Return the batches as one. `name` is their key, or their position in (input, target)."""
    first, join = batches[0], functools.partial(join_batches, pad_id=pad_id, has_tokens=has_tokens)
    if all(isinstance(batch, Mapping) for batch in batches):
        keys = dict.fromkeys(key for batch in batches for key in batch)
        return {key: join(_under(key, batches), name=key) for key in keys}
    if all(isinstance(batch, list) and len(batch) == len(first) for batch in batches):
        return [join(list(parts), name=at) for at, parts in enumerate(zip(*batches, strict=True))]
    if all(isinstance(batch, Tensor) for batch in batches):
        if len({batch.shape[1:] for batch in batches}) == 1:
            return torch.cat(batches)
        paddable = isinstance(name, str) or (has_tokens and not first.is_floating_point())
        if paddable and len({batch.ndim for batch in batches}) == 1:
            return _padded(batches, {"input_ids": pad_id, "labels": IGNORE, 1: IGNORE}.get(name, 0))
    raise ValueError(f"one is {outline(first)}, and the other {outline(batches[-1])}")


def _under(key: str, batches: list[Mapping[str, Any]]) -> list[Any]:
    """Return each batch's value for a key, with what stands in for it where a batch has none."""
    example, values = next(batch[key] for batch in batches if key in batch), []
    for batch in batches:
        if key in batch:
            values.append(batch[key])
        elif key.endswith("token_type_ids"):
            values.append(torch.zeros_like(batch["input_ids"]))
        elif isinstance(example, Mapping) and isinstance(column := next(iter(batch.values())), Mapping):
            values.append({name: rows[:, :0] for name, rows in column.items()})  # such as no negative
        elif "pixel_values" in batch or not all("pixel_values" in each for each in batches if key in each):
            raise ValueError(f"only one of them has {key}")
    return values


def _padded(tensors: list[Tensor], fill: int) -> Tensor:
    shape = map(max, zip(*(each.shape[1:] for each in tensors), strict=True))
    whole, row = tensors[0].new_full((sum(map(len, tensors)), *shape), fill), 0
    for each in tensors:
        whole[(slice(row, row + len(each)), *map(slice, each.shape[1:]))] = each
        row += len(each)
    return whole


def _joined(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [each for each in arrays if each is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


def shares_note(
    names: Sequence[str], sources: Sequence[Source], sizes: Sequence[int], drawn: Sequence[int]
) -> Note:
    """Say what each source gives to an epoch. It has `sizes` training samples, and gives `drawn`."""
    means = [(source.counted_tokens() or 0) / (source.size or 1) for source in sources]
    tokens = np.multiply(means, drawn)
    shares = [
        f"{name} gives {count / sum(drawn):.1%} of the samples"
        + (f" and {own / tokens.sum():.1%} of the counted tokens" if all(means) else "")
        + (f", going {count / size:.2g} times through its {size:,}" if count != size else "")
        for name, size, count, own in zip(names, sizes, drawn, tokens, strict=True)
    ]
    return Note(
        severity="info", code="data-shares", message=f"data.train: in each epoch, {'; '.join(shares)}."
    )

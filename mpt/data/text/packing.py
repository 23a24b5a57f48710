"""Packed text: all tokens joined, and cut into samples of one length."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpt.data.text.token_cache import Tokens
from mpt.data.text.token_source import CachedText

CHUNK_TOKENS = 2**18  # hashed at a time


class Passages(NamedTuple):
    """The records of packed text, or the lines of plain text. A sample may hold many, or a part of one."""

    ends: np.ndarray
    marks: np.ndarray  # a hash of each one's tokens

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def cut_to(self, most: int) -> "Passages":
        """Return them with any longer than `most` tokens in pieces. Copies are cut alike."""
        lengths = self.lengths
        pieces = -(-lengths // most)
        owners = np.repeat(np.arange(len(pieces)), pieces)
        numbers = np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]
        ends = np.minimum((self.ends - lengths)[owners] + (numbers + 1) * most, self.ends[owners])
        return Passages(ends, self.marks[owners] + numbers.astype(np.uint64))


class PackedSource(CachedText):
    """With `apart`, a sample gives a row for each record, or part of one, that lies in it.

    `line_ends` are the tokens that end a line, for plain text, whose records are whole files.
    """

    def __init__(
        self,
        store: Tokens,
        pad_id: int,
        named: bool,
        window: int,
        apart: bool,
        line_ends: Sequence[int] | None,
    ) -> None:
        super().__init__(store, pad_id, named)
        self.window = self.tokens_per_sample = window
        self.has_lines = line_ends is not None
        self._apart, self._line_ends = apart, line_ends
        self.size = self.first_held = self._windows(store.summary.tokens)
        self._held_from = store.summary.tokens
        # After `repacked`: where each run of adjoining tokens ends, and how far on it lies in the store.
        self._runs: tuple[np.ndarray, np.ndarray] | None = None

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        indices = indices.astype(np.int64)
        held = indices >= self.first_held
        starts = indices * self.window + held * (self._held_from - self.first_held * self.window)
        limits = np.where(held, self.store.summary.tokens, self._held_from)
        ends = np.minimum(starts + self.window + self.shift, limits)
        return self._batch(*self._cut_at_records(starts, ends) if self._apart else (starts, ends))

    def passages(self) -> Passages:
        if self._line_ends is None:
            return Passages(self.store.ends, self.store.marks)
        return _lines(self.store, self._line_ends)

    def shares(self, passages: Passages, chosen: np.ndarray) -> np.ndarray:
        """Return the share of each sample's tokens that lie in the chosen passages."""
        ends, before = np.r_[0, passages.ends], np.r_[0, np.cumsum(passages.lengths * chosen)]
        starts = np.arange(self.first_held) * self.window
        stops = np.minimum(starts + self.window + self.shift, ends[-1])
        return (np.interp(stops, ends, before) - np.interp(starts, ends, before)) / (stops - starts)

    def repacked(self, passages: Passages, held: np.ndarray) -> "PackedSource":
        """Return the text with the `held` passages packed apart, into the samples from `first_held` on."""
        order, lengths = np.argsort(held, kind="stable"), passages.lengths
        ends = np.cumsum(lengths[order])
        offsets = passages.ends[order] - ends
        last = np.append(offsets[1:] != offsets[:-1], True)
        if self._apart:
            last |= np.isin(passages.ends[order], self.store.ends)
        packed = copy.copy(self)
        packed._runs, packed._held_from = (ends[last], offsets[last]), int(lengths[~held].sum())
        packed.first_held = self._windows(packed._held_from)
        packed.size = packed.first_held + self._windows(int(lengths[held].sum()))
        return packed

    def _windows(self, tokens: int) -> int:
        return -(-max(tokens - 1, 0) // self.window)

    def _in_store(self, positions: np.ndarray) -> np.ndarray:
        if self._runs is None:
            return positions
        ends, offsets = self._runs
        return positions + offsets[ends.searchsorted(positions, "right")]

    def _cut_at_records(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joins = self.store.ends if self._runs is None else self._runs[0]
        cuts = [
            np.r_[start, joins[joins.searchsorted(start, "right") : joins.searchsorted(end)], end]
            for start, end in zip(starts, ends, strict=True)
        ]
        return np.concatenate([each[:-1] for each in cuts]), np.concatenate([each[1:] for each in cuts])


def _lines(store: Tokens, line_ends: Sequence[int]) -> Passages:
    """Hash each line as the sum of its tokens' hashes, each of which covers the token's place in the line."""
    ends, marks = [], []
    start, is_end = 0, np.zeros(max(int(store.tokens.max()), *line_ends, 0) + 1, bool)
    is_end[list(line_ends)] = True
    for file_end in store.ends.tolist():
        while start < file_end:
            tokens = store.tokens[start : min(start + CHUNK_TOKENS, file_end)]
            stops = np.flatnonzero(is_end[tokens]) + 1
            if start + len(tokens) == file_end or not len(stops):
                stops = np.union1d(stops, [len(tokens)])
            lengths = np.diff(stops, prepend=0)
            places = np.arange(stops[-1]) - np.repeat(stops - lengths, lengths)
            hashes = _splitmix64((places << 32 | tokens[: stops[-1]]).view(np.uint64))
            marks.append(np.add.reduceat(hashes, stops - lengths))
            ends.append(start + stops)
            start += int(stops[-1])
    return Passages(np.concatenate(ends), np.concatenate(marks))


def _splitmix64(values: np.ndarray) -> np.ndarray:
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values

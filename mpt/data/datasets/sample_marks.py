"""Finding the copies in a user's data set, by a hash of each sample."""

import dataclasses
import hashlib
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt import cache
from mpt.data.batches import TARGET_KEYS, leaves
from mpt.data.progress import ProgressBar
from mpt.data.seeding import RandomState, borrowed_generators, seed_from
from mpt.data.source import spread

MOST_HELD, MOST_HELD_BYTES = 50_000, 2**28  # of a data set that is cheap to read at each start
PROBES = 64  # the samples by which a data set is known again
CACHED_SECONDS = 10.0  # a data set that takes longer to read is read once
MOST_DRAWN_COPIES = 4  # of an average sample, in a data set that draws random numbers
ID_KEYS = ("id", "idx", "index", "path", "file", "filename", "file_name")


def holds_its_samples(dataset: Any) -> bool:
    """Return whether all samples can be read soon, and without running the user's code."""
    if (datasets := sys.modules.get("datasets")) and type(dataset) is getattr(datasets, "Dataset", None):
        decoded = any(hasattr(feature, "decode_example") for feature in dataset.features.values())
        plain = dataset.format["type"] != "custom" and not decoded
        return plain and len(dataset) <= MOST_HELD and dataset.data.nbytes <= MOST_HELD_BYTES
    return type(dataset) in (list, tuple) and len(dataset) <= MOST_HELD


def mark_samples(dataset: Any) -> np.ndarray | None:
    """Return a hash of each sample's input. All are read with one seed, so copies are augmented alike."""
    size = len(dataset)
    with borrowed_generators():
        reader, started = _Reader(dataset), time.perf_counter()
        key = [type(dataset).__qualname__, size, reader.marks(spread(size, PROBES).tolist())]
        is_slow = (time.perf_counter() - started) * size / PROBES > CACHED_SECONDS
        if not is_slow or (marks := cache.recall("sample-marks", key)) is None:
            marks, bar = [], ProgressBar("Looking for copies (data.reading.copies: apart skips this)", size)
            for start in range(0, size, PROBES):
                marks += reader.marks(range(start, min(start + PROBES, size)))
                bar.advance(PROBES)
            bar.finish()
            if is_slow:
                cache.remember("sample-marks", key, marks)
    # Where samples are made from random numbers, one seed would turn each class into copies of one sample.
    if reader.draws and size > MOST_DRAWN_COPIES * len(set(marks)):
        return None
    return np.array(marks, np.uint64)


class _Reader:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.draws = False  # until it is seen to, it needs no seeding

    def marks(self, indices: Sequence[int]) -> list[int]:
        before = RandomState.capture()
        marks = [self._mark(index) for index in indices]
        if self.draws or before.is_current():
            return marks
        self.draws = True
        return self.marks(indices)

    def _mark(self, index: int) -> int:
        if self.draws:
            seed_from("marks")
        try:
            sample = self._dataset[index]
            return index if sample is None else _hash(_input_of(sample))
        except Exception:  # it has no known copy, and a real fetch will report any fault
            return index


def _input_of(sample: Any) -> Any:
    """Return a sample without its label, and without any id beside its content."""
    if dataclasses.is_dataclass(sample):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, Mapping):
        inputs = [value for key, value in sample.items() if key not in (*TARGET_KEYS, *ID_KEYS)]
        if any(map(_is_content, inputs)):
            return inputs
        return [value for key, value in sample.items() if key not in TARGET_KEYS] or dict(sample)
    if isinstance(sample, tuple | list) and sample and _is_content(sample[0]) and not _is_content(sample[-1]):
        return sample[:-1]
    return sample


def _is_content(value: Any) -> bool:
    """Return whether a value is an array, an image or some words, and not a mere number or name."""
    if isinstance(value, str):
        return " " in value
    return isinstance(value, tuple | list) or bool(
        getattr(value, "ndim", hasattr(value, "__array_interface__"))
    )


def _hash(sample: Any) -> int:
    """Raises TypeError if the sample holds anything but plain data."""
    mark = hashlib.blake2b(digest_size=8)
    for leaf in leaves(sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()
        elif leaf is None or isinstance(leaf, str | int | float | os.PathLike):
            leaf = repr(leaf).encode()
        elif hasattr(leaf, "__array_interface__"):
            array = np.asarray(leaf)
            leaf = _hash(array.tolist()).to_bytes(8) if array.dtype == object else array.tobytes()
        mark.update(leaf)
        mark.update(b"\0")
    return int.from_bytes(mark.digest())

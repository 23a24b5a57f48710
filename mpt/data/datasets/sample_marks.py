"""Finding the copies in a user's data set, by a hash of each sample."""

import dataclasses
import hashlib
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt import cache
from mpt.data.batches import TARGET_KEYS, leaves
from mpt.data.progress import ProgressBar
from mpt.data.seeding import RandomState, borrowed_generators, seed_from
from mpt.data.source import spread
from mpt.object_state import ObjectState
from mpt.runs.folder import replacing
from mpt.worker.heartbeat import SCRATCH_VARIABLE

MOST_HELD, MOST_HELD_BYTES = 50_000, 2**28  # of a data set that is cheap to read at each start
PROBES = 64  # the samples by which a data set is known again
CACHED_SECONDS = 10.0  # a data set that takes longer to read is read by one of a host's workers for all
FEWEST_DRAWN_INPUTS = 10  # a data set that draws, and has no more different inputs, makes them up
# These name the sample itself. Other ids, such as a user's, are inputs.
_ID = re.compile(
    r"((image|img|sample|example|row|record|doc|clip|audio|video|text)_?)?(u?id|idx|index|name)|.*(path|file(_?name)?)",
    re.IGNORECASE,
)
_PATH = re.compile(r"[^\n]{0,255}[/\\][^\n]{1,255}\.\w{2,4}")


def holds_its_samples(dataset: Any) -> bool:
    """Return whether all samples can be read soon, and without running the user's code."""
    if (datasets := sys.modules.get("datasets")) and type(dataset) is getattr(datasets, "Dataset", None):
        decoded = any(hasattr(feature, "decode_example") for feature in dataset.features.values())
        plain = dataset.format["type"] != "custom" and not decoded
        return plain and len(dataset) <= MOST_HELD and dataset.data.nbytes <= MOST_HELD_BYTES
    return type(dataset) in (list, tuple) and len(dataset) <= MOST_HELD


def mark_samples(dataset: Any, seed: int = 0, own: ObjectState | None = None) -> np.ndarray | None:
    """Return a hash of each sample's input, or None if equal hashes would not mean copies.

    `own` has any random generators that the data set holds.
    """
    size, probes = len(dataset), spread(len(dataset), PROBES).tolist()
    with borrowed_generators():
        reader, started = _Reader(dataset, seed, own or ObjectState({})), time.perf_counter()
        key = [type(dataset).__qualname__, size, reader.marks(probes)]
        is_slow = (time.perf_counter() - started) * size / reader.reads > CACHED_SECONDS
        if reader.marks(probes) != key[-1]:
            return None
        shared = _file_of_this_start(key) if is_slow else None
        if shared and shared.exists():
            return np.fromfile(shared, np.uint64)
        marks: list[int] = []
        bar = ProgressBar("Looking for copies (data.reading.copies: apart skips this)", size)
        for start in range(0, size, PROBES):
            marks += reader.marks(range(start, min(start + PROBES, size)))
            bar.advance(PROBES)
        bar.finish()
        # A generator that mpt cannot seed may change few samples, and would still move the split each time.
        counts = Counter(marks)
        copies = [index for index, mark in enumerate(marks) if counts[mark] > 1][: 4 * PROBES]
        if reader.marks(copies) != [marks[index] for index in copies] or reader.is_generated(
            size, len(counts)
        ):
            return None
    found = np.array(marks, np.uint64)
    if shared:
        with replacing(shared) as draft:
            found.tofile(draft)
    return found


def _file_of_this_start(key: object) -> Path | None:
    """Hashes are not kept for a later start, since a few probes cannot show that no sample has changed."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    return Path(scratch, f"sample-marks-{cache.digest(key)}") if scratch else None


class _Reader:
    """Reads all samples under one seed, so that copies are augmented alike."""

    def __init__(self, dataset: Any, seed: int, own: ObjectState) -> None:
        self._dataset, self._seed, self._own = dataset, seed, own
        self._draws = self._remembers = False
        self._classes: set[int | str] = set()
        self.reads = 0

    def marks(self, indices: Sequence[int]) -> list[int]:
        if not self._draws:  # until it is seen to, it needs no seeding
            self._reseed(indices[0] if indices else None)
            is_unmoved, marks = self._watch(), list(map(self._mark, indices))
            if is_unmoved():
                return marks
            # One that caches its samples draws less the second time. It would keep the one seed's numbers.
            is_repeated = self._watch()
            self._reseed(indices[0])
            list(map(self._mark, indices))
            self._draws, self._remembers = True, not is_repeated()
        marks = []
        for index in indices:
            self._reseed(index if self._remembers else None)
            marks.append(self._mark(index))
        return marks

    def is_generated(self, size: int, distinct: int) -> bool:
        """Return whether samples are made from random numbers, so one seed makes each class one sample."""
        return self._draws and distinct < size and distinct <= max(len(self._classes), FEWEST_DRAWN_INPUTS)

    def _watch(self) -> Callable[[], bool]:
        """Return a test of whether all generators are as they are now."""
        shared, own = RandomState.capture(), ObjectState(self._own.generators)
        return lambda: shared.is_current() and not ObjectState(self._own.generators).changes_since(own)

    def _reseed(self, index: int | None) -> None:
        """With an index, seed as the first epoch does."""
        seed_from(*["marks"] if index is None else [self._seed, 0, index])
        self._own.reseed(0 if index is None else 1 + index)

    def _mark(self, index: int) -> int:
        self.reads += 1
        try:
            if (sample := self._dataset[index]) is None:
                return index
            inputs, labels = _parts_of(sample)
            labels = [
                each.tolist() if hasattr(each, "tolist") else each for each in labels[:1] if self._draws
            ]
            self._classes.update(each for each in labels if isinstance(each, int | str))
            return _hash(inputs)
        except Exception:  # it has no known copy, and a real fetch will report any fault
            return index


def _parts_of(sample: Any) -> tuple[Any, Sequence[Any]]:
    """Return a sample's input, without any id beside its content, and what may be its labels."""
    if dataclasses.is_dataclass(sample):
        sample = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    if isinstance(sample, Mapping):
        labels = [value for key, value in sample.items() if key in TARGET_KEYS and not _is_content(value)]
        fields = {key: value for key, value in sample.items() if key not in TARGET_KEYS}
        inputs = [value for key, value in fields.items() if _is_content(value) or not _ID.fullmatch(str(key))]
        return inputs if any(map(_is_content, inputs)) else list(fields.values()) or dict(sample), labels
    if isinstance(sample, tuple | list) and sample and _is_content(sample[0]):
        end = max(at for at, each in enumerate(sample, 1) if _is_content(each) or not isinstance(each, str))
        end -= not _is_content(sample[end - 1])  # of the numbers, only the last is taken for the label
        return sample[:end], sample[end:]
    return sample, ()


def _is_content(value: Any) -> bool:
    """Return whether a value is an array, an image or some words, and not a mere number, name or path."""
    if isinstance(value, str):
        return " " in value and not _PATH.fullmatch(value)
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

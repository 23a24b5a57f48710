"""From the config's `data` section to a training and a validation source."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mpt.config import Config, FileSource, Target
from mpt.config.targets import call_target, load_target
from mpt.data.datasets.arrays import source_from_arrays
from mpt.data.datasets.collate import PadTokens, stack
from mpt.data.datasets.from_targets import source_of
from mpt.data.datasets.map_style import DatasetSource, Rows
from mpt.data.loading.sample_weights import weigh_samples
from mpt.data.pretrained import Pretrained
from mpt.data.readers import ArrayReader
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.records.labels import LabelIndex
from mpt.data.seeding import seed_like_a_script
from mpt.data.source import Source, Subset
from mpt.errors import InputError, MptError
from mpt.runs.events import Note


@dataclass(frozen=True)
class SourceOpener:
    config: Config
    pretrained: Pretrained | None
    labels: LabelIndex
    encode: Callable[[RecordSet], Source]  # the task's way from records to samples
    kinds: Sequence[Kind] = ()  # of record, taken first where a file fits several layouts
    opened: dict[str, RecordSet] = field(default_factory=dict)  # the file sources so far, by key
    datasets: dict[str, Any] = field(default_factory=dict)  # each source as a user's function is to see it

    def train_and_val(self) -> tuple[Source, Source | None]:
        settings = self.config.data
        val_collate = settings.val_collate or settings.collate
        train = self.open(settings.train, settings.collate, "data.train")
        if settings.val is not None:
            return train.for_training(), self.open(settings.val, val_collate, "data.val")
        if not settings.val_fraction:
            return train.for_training(), None
        same = val_collate == settings.collate
        whole = train if same else self.open(settings.train, val_collate, "data.train")
        marks = train.marks() if settings.reading.copies == "together" else None
        kept, held = _hold_out(train.size, settings.val_fraction, marks)
        return Subset(train.for_training(), kept), Subset(whole, held)

    def sample_weights(self, train: Source) -> np.ndarray | None:
        """How likely each sample is to be drawn, of the training source that `train_and_val` gave."""
        dataset, fraction = self.datasets["data.train"], self.config.data.val_fraction
        if self.config.data.sample_weights is None:
            return None
        kept = train.indices if fraction and isinstance(train, Subset) else None
        return weigh_samples(self.config, train, dataset, kept)

    def open(self, given: Target | FileSource, collate: Target | None, key: str) -> Source:
        config, pretrained = self.config, self.pretrained
        function = None if collate is None else load_target(collate, "data.collate")
        dataset: Any = given
        if isinstance(given, Target):
            # Every call starts from the same seed, so a random_split agrees across workers and across keys.
            seed_like_a_script(config.seed)
            dataset = call_target(given, key)
        if isinstance(dataset, str | os.PathLike):
            dataset = FileSource.model_validate({"path": str(config.workdir / dataset)})
        source: Source
        if isinstance(dataset, FileSource):
            source = opened = self._open_files(
                RecordSet.find(dataset, key, pretrained, self.kinds, reading=config.data.reading)
            )
            dataset = Rows(opened)
            if function is not None:
                source = DatasetSource(dataset, function, config.seed)
                source.lengths, source.tokens_per_sample = opened.lengths, opened.tokens_per_sample
        else:
            default = PadTokens(pretrained.pad_id, config.step is not None) if pretrained else stack
            source = source_of(dataset, function or default, key, config.seed, config.train.batch_size)
        if source.size == 0:
            raise InputError(f"{key}: the dataset is empty.")
        self.datasets[key] = dataset
        return source

    def _open_files(self, records: RecordSet) -> Source:
        self.opened[records.key] = records
        if not isinstance(reader := records.reader, ArrayReader):
            if names := records.class_names:
                self.labels.declare(names)
            return self.encode(records)
        inputs, targets = reader.arrays(records.files)
        if targets is not None:
            targets = self.labels.targets(targets, str(records.source.labels or records.files[0]))
        return source_from_arrays(inputs, targets)


def fingerprint(train: Source, val: Source | None) -> dict[str, Any]:
    """A mark that is the same on every host and at every resume, if the data is."""
    return {
        "train_samples": train.size,
        "train_content": _digest(train, "data.train"),
        "val_samples": val and val.size,
        "val_content": val and _digest(val, "data.val"),
    }


def _hold_out(size: int | None, fraction: float, marks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples to train on and those to hold out. Samples with one mark stay on one side."""
    if size is None:
        raise InputError("data.val_fraction cannot split a stream. Give data.val.")
    count = max(1, round(size * fraction))
    if count >= size:
        raise InputError(f"data.val_fraction: {fraction} of {size} samples leaves none to train on.")
    # Not the run's seed, so that runs with different seeds are scored on the same samples. RandomState,
    # unlike Generator, promises the same numbers in every NumPy version.
    order = np.random.RandomState(0).permutation(size)
    if marks is None or (marks == marks[0]).all():
        return np.sort(order[count:]), np.sort(order[:count])
    _, firsts, groups, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    # A group of copies comes where its first sample does, so that its size does not make it likelier.
    queue = groups[order[firsts[groups[order]] == order]]
    queue = queue[sizes[queue] <= max(count, sizes.min())][: len(sizes) - 1]
    held = np.isin(groups, queue[: 1 + np.abs(np.cumsum(sizes[queue]) - count).argmin()])
    return np.flatnonzero(~held), np.flatnonzero(held)


def overlap_notes(train: Source, val: Source | None) -> list[Note]:
    """Say how many validation samples are copies of training samples, if any are."""
    if val is None or (held := val.marks()) is None or (trained := train.marks()) is None:
        return []
    if not len(copies := np.flatnonzero(np.isin(held, trained))):
        return []
    message = (
        f"{len(copies):,} of {len(held):,} validation samples are copies of training samples, so the "
        f"validation metrics are too good. The first is sample {copies[0]}. Remove them from one side."
    )
    severity: Any = "warning" if len(copies) > 0.01 * len(held) else "info"
    return [Note(severity=severity, code="validation-copies", message=message)]


def _digest(source: Source, key: str) -> str | None:
    """This is the first call into a user's dataset, so a failure here is bad input."""
    try:
        return source.digest()
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except MptError:
        raise
    except Exception as error:
        package = str(Path(__file__).parent) + os.sep
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(package)]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise InputError(f"{key}: reading a sample failed\n{''.join(lines).rstrip()}") from error

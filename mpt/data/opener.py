"""From the config's `data` section to a training and a validation source."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from mpt.config import Config, FileSource, Target
from mpt.config.data import Sources, listed_sources
from mpt.config.targets import call_target, load_target
from mpt.data.datasets.arrays import source_from_arrays
from mpt.data.datasets.collate import Collate, PadTokens, stack
from mpt.data.datasets.from_targets import source_of
from mpt.data.datasets.map_style import DatasetSource, Rows
from mpt.data.loading.order import Draws, Mixture
from mpt.data.loading.sample_weights import weigh_samples
from mpt.data.mixing import Concatenation, shares_note
from mpt.data.pretrained import Pretrained
from mpt.data.readers import ArrayReader
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.records.labels import LabelIndex
from mpt.data.seeding import seed_like_a_script
from mpt.data.source import Part, Source, Subset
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
    entries: dict[str, list[Source]] = field(default_factory=dict)  # the samples of each entry of a list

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

    def sample_weights(self, train: Source) -> Draws | None:
        """Return how to draw an epoch from the training source that `train_and_val` gave."""
        settings = self.config.data
        weights = [getattr(entry, "weight", 0) for entry in listed_sources(settings.train)]
        if len(weights) > 1 and all(weights):
            return Mixture(self._training_sizes(train), weights)
        if settings.sample_weights is None:
            return None
        kept = train.indices if settings.val_fraction and isinstance(train, Subset) else None
        return weigh_samples(self.config, train, self.datasets["data.train"], kept)

    def share_notes(self, train: Source, draws: Draws | None) -> list[Note]:
        """Say what share of the samples and of the counted tokens each of several training sources gives."""
        if len(entries := listed_sources(self.config.data.train)) < 2:
            return []
        names = [
            getattr(entry, "name", None)
            or Path(entry.origin if isinstance(entry, FileSource) else entry.target).name
            for entry in entries
        ]
        drawn = sizes = self._training_sizes(train)
        if isinstance(draws, Mixture):
            drawn = draws.counts
        elif draws is not None:
            drawn = [
                round(own.sum() / draws.sum() * len(draws)) for own in np.split(draws, np.cumsum(sizes)[:-1])
            ]
        return [shares_note(names, self.entries["data.train"], sizes, drawn)]

    def _training_sizes(self, train: Source) -> list[int]:
        bounds = np.cumsum([0, *(source.size or 0 for source in self.entries["data.train"])])
        return np.diff(
            np.searchsorted(train.indices, bounds) if isinstance(train, Subset) else bounds
        ).tolist()

    def open(self, given: Sources, collate: Target | None, key: str) -> Source:
        """Return the samples of one source, or of a list of them in a row."""
        function = None if collate is None else load_target(collate, "data.collate")
        entries = listed_sources(given)
        keys = [f"{key}.{at}" for at in range(len(entries))] if isinstance(given, list) else [key]
        found = dict(zip(keys, map(self._find, entries, keys), strict=True))
        if len(entries) > 1 and key == "data.train":
            self._foresee_labels([each for each in found.values() if isinstance(each, RecordSet)])
        # The first records say what the model is trained on, and one that has seen conversations can chat.
        chats = [own for own in keys if len(keys) > 1 and _kind_of(found[own]) == "messages"]
        chats.sort(key=lambda own: not found[own].has_pictures)
        opened = {own: self._open_one(found[own], function, own) for own in dict.fromkeys([*chats, *keys])}
        sources = self.entries[key] = [opened[own] for own in keys]
        if len(sources) == 1:
            source, self.datasets[key] = sources[0], self.datasets[keys[0]]
        else:
            source = self._concatenate(
                sources, keys, function, all(isinstance(f, RecordSet) for f in found.values())
            )
            self.datasets[key] = ConcatDataset([self.datasets[own] for own in keys])
        stops = np.cumsum([each.size or 0 for each in sources]).tolist()
        names = [getattr(entry, "name", None) for entry in entries]
        source.parts = list(map(Part, names, [0, *stops], stops))
        return source

    def _find(self, given: Target | FileSource, key: str) -> Any:
        """Return a file source's records, or the data set that a target gives."""
        config = self.config
        dataset: Any = given
        if isinstance(given, Target):
            # Every call starts from the same seed, so a random_split agrees across workers and across keys.
            seed_like_a_script(config.seed)
            dataset = call_target(given, key)
        if isinstance(dataset, str | os.PathLike):
            dataset = FileSource.model_validate({"path": str(config.workdir / dataset)})
        if isinstance(dataset, FileSource):
            return RecordSet.find(dataset, key, self.pretrained, self.kinds, reading=config.data.reading)
        return dataset

    def _foresee_labels(self, sources: list[RecordSet]) -> None:
        """Let the classes be those of all the training sources together."""
        for records in sources:
            if isinstance(records.reader, ArrayReader):
                if (targets := records.reader.arrays(records.files)[1]) is not None:
                    self.labels.foresee_targets(targets, str(records.files[0]))
            elif records.kind in ("labelled", "image", "tagged") and records.kind in self.kinds:
                survey = records.survey(records.kind)
                self.labels.foresee(
                    {name: first for name, (_, first) in survey.labels.items()}, survey.records
                )

    def _open_one(self, dataset: Any, collate: Collate | None, key: str) -> Source:
        config = self.config
        source: Source
        if isinstance(dataset, RecordSet):
            source = opened = self._open_files(dataset)
            dataset = Rows(opened)
            if collate is not None:
                source = DatasetSource(dataset, collate, config.seed)
                source.lengths, source.tokens_per_sample = opened.lengths, opened.tokens_per_sample
        else:
            source = source_of(
                dataset, collate or self._collate, key, config.seed, config.train.batch_size_for()
            )
        if source.size == 0:
            raise InputError(f"{key}: the dataset is empty.")
        self.datasets[key] = dataset
        return source

    @property
    def _collate(self) -> Collate:
        return PadTokens(self.pretrained.pad_id, self.config.step is not None) if self.pretrained else stack

    def _concatenate(
        self, sources: list[Source], keys: list[str], collate: Collate | None, files: bool
    ) -> Source:
        """Join files by their batches, and anything else by its samples, which one function collates."""
        if streams := [key for key, source in zip(keys, sources, strict=True) if source.size is None]:
            raise InputError(f"{streams[0]} is a stream, which cannot be in a list. Mix it in its own code.")
        if files and collate is None:
            has_text = self.pretrained is not None and any(source.has_lengths() for source in sources)
            whole = Concatenation(sources, self.pretrained.pad_id if self.pretrained and has_text else 0)
            whole.check(keys)
            return whole
        datasets: Any = [each.dataset if isinstance(each, DatasetSource) else Rows(each) for each in sources]
        return DatasetSource(ConcatDataset(datasets), collate or self._collate, self.config.seed)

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


def _kind_of(found: Any) -> Kind | None:
    return found.kind if isinstance(found, RecordSet) and not isinstance(found.reader, ArrayReader) else None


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

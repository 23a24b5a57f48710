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
from mpt.data.holdout import hold_out, overlap_notes
from mpt.data.images.store import listed_images
from mpt.data.loading.order import Draws, Mixture
from mpt.data.loading.sample_weights import weigh_samples
from mpt.data.mixing import Concatenation, shares_note
from mpt.data.pretrained import Pretrained
from mpt.data.readers import ArrayReader
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.records.labels import LabelIndex
from mpt.data.seeding import seed_like_a_script
from mpt.data.source import Part, Source, Subset, spread
from mpt.data.text.packing import PackedSource
from mpt.errors import InputError, MptError
from mpt.runs.events import Note

MOST_LISTED_FILES = 20_000  # images of a source that are checked for changes; more would slow each start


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
        train, val = self._split()
        train.listed_files = {key: _some_of(listed_images(records)) for key, records in self.opened.items()}
        return train, val

    def _split(self) -> tuple[Source, Source | None]:
        settings = self.config.data
        val_collate = settings.val_collate or settings.collate
        entries = self._open_entries(settings.train, settings.collate, "data.train")
        if settings.val is not None or not settings.val_fraction:
            train = self._join(entries, settings.train, settings.collate, "data.train").for_training()
            return train, None if settings.val is None else self.open(settings.val, val_collate, "data.val")
        entries, held = hold_out(entries, settings.val_fraction, settings.reading.copies == "together")
        train = whole = self._join(entries, settings.train, settings.collate, "data.train")
        if val_collate != settings.collate:
            again = self._open_entries(settings.train, val_collate, "data.train")
            again = [
                own if isinstance(own, PackedSource) else new for own, new in zip(entries, again, strict=True)
            ]
            whole = self._join(again, settings.train, val_collate, "data.train")
        return Subset(train.for_training(), np.flatnonzero(~held)), Subset(whole, np.flatnonzero(held))

    def overlap_notes(self, train: Source, val: Source | None) -> list[Note]:
        """Say how much of the validation data that `train_and_val` gave is a copy of its training data."""
        if not (self.config.data.val_fraction and isinstance(train, Subset) and isinstance(val, Subset)):
            return overlap_notes(self.entries["data.train"], self.entries.get("data.val", []))
        notes = overlap_notes(self._by_entry(train), self._by_entry(val))
        own = [each for each in self.entries["data.train"] if isinstance(each, DatasetSource)]
        if self.config.data.reading.copies == "together" and any(each.find_marks() is None for each in own):
            message = (
                "mpt cannot tell copies in data.train, since its samples are random or change with each "
                "read. If it has any, give data.val in place of data.val_fraction."
            )
            notes.append(Note(severity="info", code="validation-copies", message=message))
        return notes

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
        entries = self._by_entry(train) if isinstance(train, Subset) else self.entries["data.train"]
        return [source.size or 0 for source in entries]

    def _by_entry(self, side: Subset) -> list[Source]:
        """Return what each entry of `data.train` gives to one side of `val_fraction`."""
        entries = self.entries["data.train"]
        starts = np.cumsum([0, *(source.size or 0 for source in entries[:-1])])
        indices = np.split(side.indices, side.indices.searchsorted(starts[1:]))
        return [
            Subset(source, own - start) for source, own, start in zip(entries, indices, starts, strict=True)
        ]

    def open(self, given: Sources, collate: Target | None, key: str) -> Source:
        """Return the samples of one source, or of a list of them in a row."""
        return self._join(self._open_entries(given, collate, key), given, collate, key)

    def _open_entries(self, given: Sources, collate: Target | None, key: str) -> list[Source]:
        function = None if collate is None else load_target(collate, "data.collate")
        keys = _keys(given, key)
        found = dict(zip(keys, map(self._find, listed_sources(given), keys), strict=True))
        if len(keys) > 1 and key == "data.train":
            self._foresee_labels([each for each in found.values() if isinstance(each, RecordSet)])
        # The first records say what the model is trained on, and one that has seen conversations can chat.
        chats = [own for own in keys if len(keys) > 1 and _kind_of(found[own]) == "messages"]
        chats.sort(key=lambda own: not found[own].has_pictures)
        opened = {own: self._open_one(found[own], function, own) for own in dict.fromkeys([*chats, *keys])}
        return [opened[own] for own in keys]

    def _join(self, entries: list[Source], given: Sources, collate: Target | None, key: str) -> Source:
        function = None if collate is None else load_target(collate, "data.collate")
        keys, self.entries[key] = _keys(given, key), entries
        self.datasets.update(
            {own: Rows(each) for own, each in zip(keys, entries, strict=True) if own in self.opened}
        )
        source = entries[0]
        if len(entries) > 1:
            source = self._concatenate(entries, keys, function)
        elif function is not None and keys[0] in self.opened:
            source = DatasetSource(Rows(entries[0]), function, self.config.seed)
            source.lengths, source.tokens_per_sample = entries[0].lengths, entries[0].tokens_per_sample
        datasets = [self.datasets[own] for own in keys]
        self.datasets[key] = ConcatDataset(datasets) if len(keys) > 1 else datasets[0]
        stops = np.cumsum([each.size or 0 for each in entries]).tolist()
        names = [getattr(entry, "name", None) for entry in listed_sources(given)]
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
        if isinstance(dataset, RecordSet):
            source = self._open_files(dataset)
        else:
            source = source_of(
                dataset, collate or self._collate, key, config.seed, config.train.batch_size_for()
            )
            self.datasets[key] = dataset
        if source.size == 0:
            raise InputError(f"{key}: the dataset is empty.")
        return source

    @property
    def _collate(self) -> Collate:
        return PadTokens(self.pretrained.pad_id, self.config.step is not None) if self.pretrained else stack

    def _concatenate(self, sources: list[Source], keys: list[str], collate: Collate | None) -> Source:
        """Join files by their batches, and anything else by its samples, which one function collates."""
        if streams := [key for key, source in zip(keys, sources, strict=True) if source.size is None]:
            raise InputError(f"{streams[0]} is a stream, which cannot be in a list. Mix it in its own code.")
        if collate is None and all(key in self.opened for key in keys):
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


def _keys(given: Sources, key: str) -> list[str]:
    return [f"{key}.{at}" for at in range(len(given))] if isinstance(given, list) else [key]


def _some_of(files: list[str]) -> list[str]:
    return [files[at] for at in spread(len(files), MOST_LISTED_FILES)]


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

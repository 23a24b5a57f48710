"""A file source's records, as a task reads them, and the account of how they were read."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt import cache
from mpt.config import FileSource
from mpt.config.sources import Reading
from mpt.data.batches import leaves
from mpt.data.pretrained import Pretrained
from mpt.data.readers import ArrayReader, OnRead, Reader, Record, TextReader, find_reader
from mpt.data.readers.base import TRAINING_SPLITS, split_named
from mpt.data.readers.files import glob_root
from mpt.data.readers.folders import refuse_doubtful_splits
from mpt.data.record_splits import Splits, count_splits, split_fields, split_of, splits_in
from mpt.data.records.fields import field_names, folded
from mpt.data.records.kinds import BadRecord, Kind
from mpt.data.records.labels import by_class, label_warnings
from mpt.data.records.layouts import TEXTS
from mpt.data.records.pictures import has_pictures
from mpt.data.records.shapes import Shape
from mpt.data.records.survey import INPUT_NAMES, Survey
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.units import listed, plural

LOOSE_IMAGE = "this image has no label. In a folder of images, each lies in the folder of its class"


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Report a `BadRecord` as bad input, with its file and line."""
    try:
        yield
    except BadRecord as fault:
        raise InputError(f"{place}: {fault}.") from None


@dataclass
class RecordSet:
    source: FileSource
    key: str  # names it in messages, as in data.train
    reader: Reader
    files: list[Path]
    pretrained: Pretrained | None = None  # whose chat template, if it has one, Alpaca records go through
    kinds: Sequence[Kind] = ()  # taken first where the records fit several layouts
    answers: bool = True  # False for prediction, where labels and completions are optional
    _survey: Survey | None = None

    @classmethod
    def find(
        cls,
        source: FileSource,
        key: str,
        pretrained: Pretrained | None = None,
        kinds: Sequence[Kind] = (),
        answers: bool = True,
        reading: Reading | None = None,
    ) -> "RecordSet":
        reader, files = find_reader(source, key, reading)
        if reader.trains and reader.picks_split and reader.split is None and source.split is None:
            refuse_doubtful_splits(files, glob_root(Path(source.path)), reader.name, key)
        return cls(source, key, reader, files, pretrained, kinds, answers)

    @property
    def reading(self) -> Reading:
        return self.reader.reading

    def records(self, on_read: OnRead = lambda _: None) -> Iterator[Record]:
        """Return the records as the files have them. Where a field names splits, those of one."""
        records = self.reader.records(self.files, on_read)
        if (chosen := self._rows_of_split) is None:
            return records
        fields, split = chosen
        return (record for record in records if split_of(record, fields) == split)

    @cached_property
    def _rows_of_split(self) -> tuple[list[str], str] | None:
        """The fields that name each record's split, and the split to read."""
        reader = self.reader
        has_fields = not isinstance(reader, TextReader | ArrayReader) and reader.name != "images"
        if has_fields:
            next(reader.records(self.files), None)  # which may choose a sheet or a list by its split
        if chosen := reader.split:  # a training split may still mark some of its records as held out
            if not (
                reader.trains and self.reading.splits == "pick" and split_named(chosen) in TRAINING_SPLITS
            ):
                return None
        elif not reader.picks_split:
            return None
        asked = self.source.split is not None and not chosen
        counts = self._split_counts() if has_fields else {}
        is_named = not asked and all(split_named(file.name) for file in self.files)
        fields = split_fields(counts, self.key, asked, only_sure=bool(chosen) or is_named)
        splits = splits_in(counts, fields)
        if fields and (not chosen or "train" in splits):
            split = "train" if chosen else reader.choose_split(splits)
            if others := [name for name in splits if name != split]:
                reader.remarks["splits"] = (
                    f"By {listed(fields)}, the records of {listed(others)} are left out."
                )
            return fields, split
        if asked:
            raise InputError(f"{self.key}.split does nothing for {self.source.origin}, which has no splits.")
        return None

    def _split_counts(self) -> Splits:
        key = [cache.stamps(self.files), self.source.model_dump(), self.reader.split]
        if (counts := cache.recall("splits", key)) is None:
            # Each file has columns of its own, and each record of JSON may have fields of its own.
            parts = [self.files] if self.source.hf else [[file] for file in self.files]
            read = field_names(self.source.fields) | set(map(folded, self.source.ignore or ()))
            counts = count_splits(map(self.reader.records, parts), read, self.reader.name != "json")
            cache.remember("splits", key, counts)
        return dict(counts)

    @cached_property
    def shape(self) -> Shape:
        """The first record's shape, which all the others must have."""
        records = self.records()
        if isinstance(self.reader, TextReader) or (first := next(records, None)) is None:
            return Shape(TEXTS, self.source, self.reading)
        with errors_at(first.place):
            if self.answers and list(first.fields) == ["image"]:
                raise BadRecord(LOOSE_IMAGE)
            pictures = self.pretrained is not None and self.pretrained.takes_pictures
            shape = Shape.of(
                first.fields,
                self.source,
                self.reading,
                answers=self.answers,
                kinds=self.kinds,
                pictures=pictures,
            )
        if self.source.label_separator and "label" not in shape.layout.checks and self.answers:
            raise InputError(f"{self.key}.label_separator does nothing: the records have no label.")
        if shape.layout.plain and not (self.pretrained and self.pretrained.tokenizer.chat_template):
            return shape.with_layout(shape.layout.plain)
        return shape

    @property
    def kind(self) -> Kind:
        return self.shape.kind

    @property
    def has_pictures(self) -> bool:
        """Whether these are conversations for a model that takes pictures, and any of them has one."""
        return self.shape.pictures and self.survey(self.kind).with_pictures > 0

    @property
    def pack(self) -> bool:
        return isinstance(self.reader, TextReader) if self.source.pack is None else bool(self.source.pack)

    @property
    def class_names(self) -> list[str] | None:
        """The classes in the order that the file declares, if it does."""
        if self.kind not in ("labelled", "image", "tagged") or not self.reader.class_names:
            return None
        first = next(self.reader.records(self.files))
        columns = self.shape.columns(first.fields)
        return self.reader.class_names.get(columns.get("label", columns.get("tags", "")))

    def identity(self) -> object:
        """All that the records depend on, besides the files' content."""
        title, keys = self.shape.layout.title, self.source.model_dump(exclude={"weight", "name"})
        return [keys, self.reading.model_dump(), self.reader.split, self._rows_of_split, title, self.answers]

    def read(self, kind: Kind, on_read: OnRead = lambda _: None) -> Iterator[tuple[dict[str, Any], Record]]:
        """Each record's checked fields under their standard names, with the record as the file has it.

        `kind` is the records' own, or `text` to read labelled texts without their labels.
        """
        shape, survey = self._shape_for(kind), Survey()
        judged = self.answers and kind in ("completion", "messages")
        for record in self.records(on_read):
            try:  # not `errors_at`, which would cost as much as all the rest
                if kind == "image" and self.answers and list(record.fields) == ["image"]:
                    raise BadRecord(LOOSE_IMAGE)
                fields, columns = shape.read(record.fields, record.folder), shape.columns(record.fields)
                if len(record.fields) > len(columns):
                    if judged:
                        self._refuse_rejected_answer(record.fields)
                    if self.answers and self.reading.dropped == "refuse":
                        self._refuse_unread_input(record.fields, columns, fields)
            except BadRecord as fault:
                raise InputError(f"{record.place}: {fault}.") from None
            survey.add(record.fields, columns, fields.get("label", fields.get("tags")), record.place)
            survey.with_pictures += shape.pictures and has_pictures(fields["messages"])
            yield fields, record
        survey.remarks = list(self.reader.remarks.values())
        cache.remember("surveys", self._survey_key(kind), survey.to_json())
        self._survey = survey

    def refuse(self, problem: str) -> InputError:
        """An error about all the records, placed at the first."""
        first = next(self.reader.records(self.files), None)
        return InputError(f"{first.place if first else self.key}: {problem}.")

    def account(
        self, task: str, kinds: Sequence[Kind], guessed: bool, classes: Sequence[str] = ()
    ) -> tuple[Note, list[Note]]:
        """A note on how the records were read, and warnings where that looks unintended.

        `kinds` are those that `task` takes, and `guessed` says that the config names no task.
        """
        reader, key = self.reader, self.key
        lead = f"{key}: read" if key.startswith("data.") else "Read"
        words = f"{lead} {reader.describe(self.files)}, for the task {task}."
        warnings: list[Note] = []
        if isinstance(reader, ArrayReader) or (isinstance(reader, TextReader) and self.pack):
            remarks = list(reader.remarks.values())
        else:
            kind = self.kind if self.kind in kinds else "text"
            survey = self.survey(kind)
            used = [own if folded(own) == name else f"{own} (as {name})" for own, name in survey.used.items()]
            remarks = [
                f"{plural(survey.records, 'record')}: {self._shape_for(kind).layout.title}.",
                f"Fields used: {listed(used)}; ignored: {listed(list(survey.ignored), 12) or 'none'}.",
                *survey.remarks,
            ]
            warnings += survey.field_warnings(key, kind, self.source.ignore or (), guessed)
            warnings += label_warnings(by_class(survey.labels, classes)) if classes and reader.trains else ()
            if absent := [
                n for n in self.source.ignore or () if folded(n) not in map(folded, survey.ignored)
            ]:
                message = f'{key}.ignore names "{absent[0]}", which no record has.'
                warnings.append(Note(severity="warning", code="idle-ignore", message=message))
        if classes and reader.trains:
            numbered = list(classes) == [str(index) for index in range(len(classes))]
            remarks.append(f"Classes, in order: {f'0 to {classes[-1]}' if numbered else listed(classes)}.")
        said = Note(severity="info", code="data-read", message=" ".join([words, *remarks]))
        return said, [*reader.notes, *warnings]

    def _shape_for(self, kind: Kind) -> Shape:
        return self.shape.with_layout(TEXTS) if kind == "text" != self.kind else self.shape

    def _refuse_rejected_answer(self, fields: dict[str, Any]) -> None:
        ignored = map(folded, self.source.ignore or ())
        marks = {"label", "labels", *(["kto_tag"] if self.reading.turns == "marked" else ())}
        for name in set(map(folded, fields)) & marks - set(ignored):
            if any(folded(own) == name and folded(str(value)) == "false" for own, value in fields.items()):
                raise BadRecord(
                    f'"{name}" is false, which marks an answer to avoid, and mpt would learn it. Remove such '
                    "records, or give pairs of prompt, chosen and rejected. "
                    f"To learn every answer, set {self.key}.ignore: [{name}]"
                )

    def _refuse_unread_input(
        self, record: dict[str, Any], columns: dict[str, str], read: dict[str, Any]
    ) -> None:
        """Raise if a field that the model is meant to see is neither read nor repeated in one that is."""
        sees = self.pretrained is not None and self.reading.fields == "all" and self.pretrained.takes_pictures
        for key, value in record.items():
            is_input = INPUT_NAMES.fullmatch(folded(key)) or (sees and folded(key) == "image")
            if key in columns.values() or not is_input:
                continue
            if folded(key) in map(folded, self.source.ignore or ()):
                continue
            seen = [text for text in leaves(read) if isinstance(text, str)]
            for part in leaves(value):
                if isinstance(part, bytes) or (
                    isinstance(part, str)
                    and part.strip() not in ("", "[]")
                    and not any(part.strip() in text for text in seen)
                ):
                    raise BadRecord(
                        f'the field "{key}" would not reach the model, which sees only '
                        f"{' and '.join(columns.values())}. Join it to that, or map it with `fields`. "
                        f"If it is not needed, set {self.key}.ignore: [{key}]"
                    )

    def _survey_key(self, kind: Kind) -> object:
        return [cache.stamps(self.files), self.identity(), kind]

    def survey(self, kind: Kind) -> Survey:
        """The survey of this run's pass over the records, or of the earlier one that filled the cache."""
        if self._survey is None and (saved := cache.recall("surveys", self._survey_key(kind))):
            with contextlib.suppress(KeyError, TypeError):
                return Survey.from_json(saved)
        if self._survey is None:
            for _ in self.read(kind):
                pass
        assert self._survey is not None
        return self._survey

"""A file source's records, as a task reads them, and the account of how they were read."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt import cache
from mpt.config import FileSource
from mpt.data.pretrained import Pretrained
from mpt.data.readers import ArrayReader, OnRead, Reader, Record, TextReader, find_reader
from mpt.data.records.fields import folded
from mpt.data.records.kinds import BadRecord, Kind
from mpt.data.records.labels import label_warnings
from mpt.data.records.layouts import TEXTS
from mpt.data.records.shapes import Shape
from mpt.data.records.survey import Survey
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
    ) -> "RecordSet":
        return cls(source, key, *find_reader(source, key), pretrained, kinds, answers)

    @cached_property
    def shape(self) -> Shape:
        """The first record's shape, which all the others must have."""
        names, ignore = self.source.fields, self.source.ignore or ()
        first = None if isinstance(self.reader, TextReader) else next(self.reader.records(self.files), None)
        if first is None:
            return Shape(TEXTS, names)
        with errors_at(first.place):
            if self.answers and list(first.fields) == ["image"]:
                raise BadRecord(LOOSE_IMAGE)
            shape = Shape.of(first.fields, names, ignore, answers=self.answers, kinds=self.kinds)
        if shape.needs_no_template and not (self.pretrained and self.pretrained.tokenizer.chat_template):
            return shape.without_template()
        return shape

    @property
    def kind(self) -> Kind:
        return self.shape.kind

    @property
    def pack(self) -> bool:
        return isinstance(self.reader, TextReader) if self.source.pack is None else bool(self.source.pack)

    @property
    def class_names(self) -> list[str] | None:
        """The classes in the order that the file declares, if it does."""
        if self.kind not in ("labelled", "image") or not self.reader.class_names:
            return None
        first = next(self.reader.records(self.files))
        return self.reader.class_names.get(self.shape.columns(first.fields).get("label", ""))

    def identity(self) -> object:
        """All that the records depend on, besides the files' content."""
        return [self.source.model_dump(), self.reader.split, self.shape.layout.title, self.answers]

    def read(self, kind: Kind, on_read: OnRead = lambda _: None) -> Iterator[tuple[dict[str, Any], Record]]:
        """Each record's checked fields under their standard names, with the record as the file has it.

        `kind` is the records' own, or `text` to read labelled texts without their labels.
        """
        shape, survey = self._shape_for(kind), Survey()
        judged = self.answers and kind in ("completion", "messages")
        for record in self.reader.records(self.files, on_read):
            try:  # not `errors_at`, which would cost as much as all the rest
                if kind == "image" and self.answers and list(record.fields) == ["image"]:
                    raise BadRecord(LOOSE_IMAGE)
                fields, columns = shape.read(record.fields, record.folder), shape.columns(record.fields)
                if judged and len(record.fields) > len(columns):
                    self._refuse_rejected_answer(record.fields)
            except BadRecord as fault:
                raise InputError(f"{record.place}: {fault}.") from None
            survey.add(record.fields, columns, fields.get("label"), record.place)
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
            survey = self._surveyed(kind)
            used = [own if folded(own) == name else f"{own} (as {name})" for own, name in survey.used.items()]
            remarks = [
                f"{plural(survey.records, 'record')}: {self._shape_for(kind).layout.title}.",
                f"Fields used: {listed(used)}; ignored: {listed(list(survey.ignored), 12) or 'none'}.",
                *survey.remarks,
            ]
            warnings += survey.field_warnings(key, kind, self.source.ignore or (), guessed)
            warnings += label_warnings(survey.labels) if key == "data.train" else ()
            if absent := [
                n for n in self.source.ignore or () if folded(n) not in map(folded, survey.ignored)
            ]:
                message = f'{key}.ignore names "{absent[0]}", which no record has.'
                warnings.append(Note(severity="warning", code="idle-ignore", message=message))
        if classes and key == "data.train":
            numbered = list(classes) == [str(index) for index in range(len(classes))]
            remarks.append(f"Classes, in order: {f'0 to {classes[-1]}' if numbered else listed(classes)}.")
        said = Note(severity="info", code="data-read", message=" ".join([words, *remarks]))
        return said, [*reader.notes, *warnings]

    def _shape_for(self, kind: Kind) -> Shape:
        return self.shape.with_layout(TEXTS) if kind == "text" else self.shape

    def _refuse_rejected_answer(self, fields: dict[str, Any]) -> None:
        ignored = map(folded, self.source.ignore or ())
        for name in set(map(folded, fields)) & {"label", "labels"} - set(ignored):
            if any(folded(own) == name and folded(str(value)) == "false" for own, value in fields.items()):
                raise BadRecord(
                    f'"{name}" is false, which marks an answer to avoid, and mpt would learn it. Remove such '
                    "records, or give pairs of prompt, chosen and rejected. "
                    f"To learn every answer, set {self.key}.ignore: [{name}]"
                )

    def _survey_key(self, kind: Kind) -> object:
        return [cache.stamps(self.files), self.identity(), kind]

    def _surveyed(self, kind: Kind) -> Survey:
        """The survey of this run's pass over the records, or of the earlier one that filled the cache."""
        if self._survey is None and (saved := cache.recall("surveys", self._survey_key(kind))):
            with contextlib.suppress(KeyError, TypeError):
                return Survey.from_json(saved)
        if self._survey is None:
            for _ in self.read(kind):
                pass
        assert self._survey is not None
        return self._survey

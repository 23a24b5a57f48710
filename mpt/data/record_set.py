"""A file source's records, as a task reads them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpt.config import FileSource
from mpt.data.readers import OnRead, Reader, Record, TextReader, find_reader
from mpt.data.records import BadRecord, Kind, Shape
from mpt.errors import InputError


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Report a `BadRecord` as bad input, with its file and line."""
    try:
        yield
    except BadRecord as fault:
        raise InputError(f"{place}: {fault}.") from None


@dataclass(frozen=True)
class RecordSet:
    source: FileSource
    key: str  # names it in messages, as in data.train
    reader: Reader
    files: list[Path]

    @classmethod
    def find(cls, source: FileSource, key: str) -> "RecordSet":
        return cls(source, key, *find_reader(source, key))

    @cached_property
    def kind(self) -> Kind:
        """The first record's kind, which all the others must have."""
        first = None if isinstance(self.reader, TextReader) else next(self.reader.records(self.files), None)
        if first is None:
            return "text"
        with errors_at(first.place):
            return Shape.of(first.fields, self.source.fields).kind

    @property
    def pack(self) -> bool:
        return isinstance(self.reader, TextReader) if self.source.pack is None else self.source.pack

    def read(self, kind: Kind, on_read: OnRead = lambda _: None) -> Iterator[tuple[dict[str, Any], Record]]:
        """Each record's checked fields under their standard names, with the record as the file has it."""
        shape = Shape(kind, self.source.fields)
        for record in self.reader.records(self.files, on_read):
            with errors_at(record.place):
                fields = shape.read(record.fields)
            yield fields, record

    def refuse(self, problem: str) -> InputError:
        """An error about all the records, placed at the first."""
        first = next(self.reader.records(self.files), None)
        return InputError(f"{first.place if first else self.key}: {problem}.")

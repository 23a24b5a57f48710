"""JSON Lines, a JSON array, or records inside a JSON object, read one record at a time."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.readers.files import read_chunks
from mpt.data.records.fields import field_names, folded, shown
from mpt.data.records.kinds import BadRecord
from mpt.data.records.limits import (
    MAX_DEPTH,
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_VALUES,
    TOO_DEEP,
    TOO_MANY,
    check_nesting,
)
from mpt.errors import InputError

SPACE = re.compile("[ \t\n\ufeff]*")  # files that were joined with `cat` keep their BOMs
NUMBERS = re.compile(r"\[[\s\[]*-?\d[\d\s,.\[\]-]{200}")  # how a long list of them starts
TURN_KEYS = {"role", "from", "human"}


class Member(NamedTuple):
    """The outline of one value of a file's top-level object."""

    bracket: str  # "[", "{", or "" for a plain value
    first_key: str = ""
    first: Any = None

    @property
    def holds_objects(self) -> bool:
        return self.bracket == "[" and isinstance(self.first, dict)

    @property
    def holds_turns(self) -> bool:
        return self.holds_objects and bool(TURN_KEYS & set(self.first))


class JsonReader(Reader):
    name = "json"
    title = "JSON records"
    is_text = True
    pattern = re.compile(r"\.(json|jsonl|jsonlines|ndjson|ldjson|jl)$")
    keys = Reader.keys | {"encoding", "subset"}

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        if file not in self._outlines:
            self._outlines[file] = self._outline(file)
        scanner = Scanner(file, read_chunks(self, file, on_read))
        if (records := self._within_object(file, scanner, self._outlines[file])) is not None:
            yield from records
        elif self.source.subset is not None:
            raise InputError(f"{self.key}.subset does nothing for {file}, which is no object of lists.")
        elif scanner.peek() != "[":
            while scanner.peek():
                yield scanner.record()
        else:
            yield from (scanner.record() for _ in scanner.entries())
            if scanner.peek():
                raise scanner.fault(
                    'text follows the end of the array. A record is an object, such as {"text": ...}'
                )

    @cached_property
    def _outlines(self) -> dict[Path, dict[str, Member]]:
        return {}

    def _outline(self, file: Path) -> dict[str, Member]:
        """Return the members of the file's object, or nothing if that object is a record, or one of many."""
        scanner, members = Scanner(file, read_chunks(self, file, lambda _: None)), {}
        known = field_names(self.source.fields)
        if scanner.peek() != "{" or re.search(r"\.(jsonl|ndjson|jl)", file.name.lower()):
            return {}
        for key in scanner.entries():
            if (bracket := scanner.peek()) not in ("[", "{"):
                if folded(key) in known:
                    return {}
                members[key] = Member("", first=scanner.value())
                continue
            if scanner.starts_with(NUMBERS):  # far quicker to parse at once
                members[key] = Member("[", first=scanner.value()[0])
                continue
            first = ("", None)
            for size, inner in enumerate(scanner.entries(), 1):
                value = scanner.value()
                first = (inner, value) if size == 1 else first
                if size > MAX_RECORD_VALUES and not isinstance(value, dict):
                    raise scanner.fault(f"this object {TOO_MANY}. Save a larger table as JSON Lines")
            members[key] = Member(bracket, *first)
            if members[key].holds_turns:
                return {}
        return {} if scanner.peek() else members

    def _within_object(
        self, file: Path, scanner: "Scanner", members: dict[str, Member]
    ) -> Iterator[Record] | None:
        """Return the records in an object: under one key, or in one of the forms that pandas writes."""
        if not members:
            return None
        known, brackets = field_names(self.source.fields), {each.bracket for each in members.values()}
        if {"columns", "data"} <= set(members) <= {"columns", "data", "index"} and brackets == {"["}:
            return _from_rows(file, _whole(scanner))
        if brackets == {"{"}:
            by_row = all(map(str.isdigit, members)) or not (
                known & set(map(folded, members))
                or all(each.first_key.isdigit() for each in members.values())
            )
            return (
                (scanner.record() for _ in scanner.entries())
                if by_row
                else _from_columns(file, _whole(scanner))
            )
        if lists := [key for key, member in members.items() if member.holds_objects]:
            chosen = self.choose_table(file, lists, "lists")
            self.remarks.setdefault("list", f'The records are those under "{chosen}".')
            return _under(scanner, chosen)
        texts = any(isinstance(each.first, str) for each in members.values())
        if brackets == {"["} and texts and "tokens" not in map(folded, members):
            return _from_columns(file, _whole(scanner))
        return None


def _under(scanner: "Scanner", chosen: str) -> Iterator[Record]:
    for key in scanner.entries():
        if scanner.peek() not in ("[", "{"):
            scanner.value()
            continue
        for _ in scanner.entries():
            if key == chosen:
                yield scanner.record()
            else:
                scanner.value()


def _whole(scanner: "Scanner") -> dict[str, dict[str, Any]]:
    """Load an object of lists or of objects. A list's entries get their positions as keys."""
    return {key: {inner: scanner.value() for inner in scanner.entries()} for key in scanner.entries()}


def _from_columns(file: Path, columns: dict[str, dict[str, Any]]) -> Iterator[Record]:
    first, rows = next(iter(columns.items()))
    for name, cells in columns.items():
        if cells.keys() != rows.keys():
            raise InputError(f'{file}: the columns "{first}" and "{name}" do not have the same rows.')
    for row in rows:
        yield Record({name: cells[row] for name, cells in columns.items()}, f"{file}, row {row}", file.parent)


def _from_rows(file: Path, table: dict[str, dict[str, Any]]) -> Iterator[Record]:
    names = list(map(str, table["columns"].values()))
    for row, cells in table["data"].items():
        if not isinstance(cells, list) or len(cells) != len(names):
            raise InputError(
                f"{file}, row {row}: a row must be a list of {len(names)} cells, not {shown(cells)}."
            )
        yield Record(dict(zip(names, cells, strict=True)), f"{file}, row {row}", file.parent)


class Scanner:
    """Feeds `json` a record at a time. Streaming parsers such as ijson give no lines, and refuse NaN."""

    def __init__(self, file: Path, chunks: Iterator[str]) -> None:
        self._file, self._folder = file, file.parent
        self._chunks = chunks
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = SPACE.match(self._text, self._at)
            assert space is not None
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._at) is not None

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def entries(self) -> Iterator[str]:
        """Yield each key or position of the next object or array. The caller reads each value."""
        end, noun = ("}", "object") if self.peek() == "{" else ("]", "array")
        self._at += 1
        position = 0
        while self.peek() not in (end, ""):
            key = self.value() if end == "}" else str(position)
            if end == "}" and not (isinstance(key, str) and self.take(":")):
                raise self.fault('this record is not valid JSON: expected a quoted name and ":"')
            yield key
            position += 1
            if not self.take(",") and self.peek() not in (end, ""):
                raise self.fault(f'expected "," or "{end}" after a record')
        if not self.take(end):
            raise self.fault(f"the {noun} is never closed; the file may be truncated")

    def record(self) -> Record:
        self.peek()
        place, value = f"{self._file}:{self._line}", self.value()
        if not isinstance(value, dict):
            raise InputError(
                f'{place}: a record must be an object, such as {{"text": ...}}, not {shown(value)}.'
            )
        return Record(value, place, self._folder)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                # A number may go on in the next chunk, as 1.5 does after "1.".
                if not isinstance(value, int | float) or end + 2 < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line is not for want of more text.
                if self._text.find("\n", error.pos) < 0:
                    self._check_size(len(self._text))
                    if self._read_more():
                        continue
                near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                raise self.fault(f"this record is not valid JSON: {reason}, near {near!r}") from None
            except RecursionError:
                raise self.fault(f"this record {TOO_DEEP}") from None
            except ValueError:
                raise self.fault("this record has too long a number") from None
        self._check_size(end)
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > MAX_DEPTH or end - self._at > MAX_RECORD_VALUES:
            try:
                check_nesting(value)
            except BadRecord as fault:
                raise self.fault(f"this record {fault}") from None
        self._move_to(end)
        return value

    def fault(self, message: str) -> InputError:
        return InputError(f"{self._file}:{self._line}: {message}.")

    def _check_size(self, end: int) -> None:
        if end - self._at > MAX_RECORD_CHARACTERS:
            raise self.fault(f"a record may have {MAX_RECORD_CHARACTERS:,} characters at most. Split it")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed a few times and not once a chunk."""
        held, added = self._text[self._at :], ""
        for chunk in self._chunks:
            added += chunk
            if len(added) >= len(held):
                break
        if added:
            self._text, self._at = held + added, 0
        return bool(added)

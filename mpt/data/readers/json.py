"""JSON Lines, or a JSON array, read one record at a time so that memory does not grow with the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.readers.files import MAX_RECORD_CHARACTERS, read_chunks
from mpt.data.records.fields import shown
from mpt.errors import InputError

SPACE = re.compile("[ \t\n\ufeff]*")  # files that were joined with `cat` keep their BOMs


class JsonReader(Reader):
    name = "json"
    title = "JSON records"
    is_text = True
    pattern = re.compile(r"\.(json|jsonl|jsonlines|ndjson|ldjson|jl)$")

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        scanner = Scanner(file, read_chunks(file, on_read))
        if not scanner.take("["):
            while scanner.peek():
                yield scanner.record()
            return
        while scanner.peek() not in ("]", ""):
            yield scanner.record()
            if not scanner.take(",") and scanner.peek() not in ("]", ""):
                raise scanner.fault('expected "," or "]" after a record')
        if not scanner.take("]"):
            raise scanner.fault("the array is never closed; the file may be truncated")
        if scanner.peek():
            raise scanner.fault(
                'text follows the end of the array. A record is an object, such as {"text": ...}'
            )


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

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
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
            except (RecursionError, ValueError):
                raise self.fault("this record is nested too deeply, or has too long a number") from None
        self._check_size(end)
        if not isinstance(value, dict):
            raise self.fault(f'a record must be an object, such as {{"text": ...}}, not {shown(value)}')
        record = Record(value, f"{self._file}:{self._line}", self._folder)
        self._move_to(end)
        return record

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

"""Reading events back, from a file that may be growing, torn, or written by a later mpt."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mpt.errors import InputError
from mpt.runs.events import Event, Launched

FORMAT = Launched.format

_KINDS = {kind.__name__.lower().encode(): kind for kind in Event.__subclasses__()}
_KIND = re.compile(rb'"event"\s*:\s*"([^"]*)"')
_FORMAT = re.compile(rb'"format"\s*:\s*(\d+)')
_PROGRESS_PER_READ = 1000


@functools.cache
def _adapter(kind: bytes) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[kind])


class EventReader:
    """Gives each whole line of one events file once. Unknown events and fields are passed over."""

    def __init__(self, path: Path, with_steps: bool = True, offset: int = 0) -> None:
        self._with_steps = with_steps
        self.path = path
        self.damaged_lines = 0
        self.torn = False
        self.offset = offset

    def read(self) -> Iterator[Event]:
        """The events written since the last call."""
        for kind, line in self._spaced_lines():
            if kind == b"steps" and not self._with_steps:
                continue
            if kind == b"launched":
                self._check_format(line)
            try:
                yield _adapter(kind).validate_json(line)
            except ValidationError:
                self.damaged_lines += 1

    def _spaced_lines(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the new lines. Progress events hold totals, so those of a long file are only sampled."""
        try:
            unread = self.path.stat().st_size - self.offset
        except (FileNotFoundError, NotADirectoryError):
            return
        if unread <= 0:
            return
        due = 0
        held: list[tuple[bytes, bytes]] = []
        for kind, line in self._lines():
            if kind == b"progress":
                if self.offset < due:
                    held = [*held[-1:], (kind, line)]  # two, since the last may be damaged
                    continue
                due, held = self.offset + unread // _PROGRESS_PER_READ, []
            elif kind == b"started":
                yield from held
                due, held = 0, []
            yield kind, line
        yield from held

    def _lines(self) -> Iterator[tuple[bytes, bytes]]:
        try:
            file = self.path.open("rb", buffering=1 << 16)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        with file:
            file.seek(self.offset)
            for line in file:
                self.torn = not line.endswith(b"\n")
                if self.torn:
                    return
                self.offset += len(line)
                if found := _KIND.search(line):
                    if found[1] in _KINDS:
                        yield found[1], line.removeprefix(b"\xef\xbb\xbf")
                elif line.strip():
                    self.damaged_lines += 1

    def _check_format(self, line: bytes) -> None:
        # Before validation: a newer Launched need not have today's fields.
        if (found := _FORMAT.search(line)) and int(found[1]) > FORMAT:
            raise InputError(
                f"{self.path} is in format {int(found[1])}, and this mpt reads format {FORMAT}. "
                "Upgrade mpt to read this run."
            )


def last_event(path: Path, *kinds: type[Event]) -> Any:
    """The newest event of these kinds in a file, or None."""
    return [None, *(each for each in EventReader(path, with_steps=False).read() if type(each) in kinds)][-1]

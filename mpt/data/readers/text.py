"""Plain text: one long document, or a record for each line."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.readers.files import CHUNK_CHARACTERS, read_chunks, read_lines
from mpt.data.records.fields import field_names, folded
from mpt.errors import InputError

CHECKED_FILES = 20
JSON_START = re.compile(r'\[?\s*\{\s*"[^"\n]*"\s*:')


class TextReader(Reader):
    name = "text"
    title = "plain text"
    is_text = True
    pattern = re.compile("")
    keys = frozenset({"pack", "split", "encoding"})

    def select(self, found: Sequence[Path]) -> list[Path]:
        """Refuse records under a name that does not show it: their braces and keys would be learnt."""
        for file in found[:CHECKED_FILES] if self.source.format == "auto" else ():
            if name := self._format_within(file):
                raise InputError(
                    f"{file}: by its name this is plain text, but it holds records. Set {self.key}.format: "
                    f"{name} to read them, or {self.key}.format: text to train on the file as it is written."
                )
        return list(found)

    def _format_within(self, file: Path) -> str | None:
        with contextlib.closing(read_chunks(self, file, lambda _: None)) as chunks:
            head = next(chunks, "").lstrip()
        if JSON_START.match(head):
            return "json"
        header = [folded(cell).strip('"') for cell in re.split("[,;\t]", head.partition("\n")[0])]
        named = set(header) & field_names(self.source.fields)
        return "csv" if named and len(header) > 1 and all(" " not in cell for cell in header) else None

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """The lines that are not blank."""
        for number, line in enumerate(read_lines(self, file, on_read, "Split it, or set pack: true"), 1):
            if line.strip():
                yield Record({"text": line[:-1]}, f"{file}:{number}")

    def passages(self, file: Path, on_read: OnRead) -> Iterator[str]:
        """The whole text, ending in a newline, cut where tokenizers split anyway: before white space."""
        held = ""
        for chunk in read_chunks(self, file, on_read):
            if len(held) >= CHUNK_CHARACTERS:
                newline = held.rfind("\n", len(held) // 2)
                cut = len(held[: newline if newline > 0 else held.rfind(" ") + 1].rstrip())
                cut = cut if cut > len(held) // 4 else len(held)
                yield held[:cut]
                held = held[cut:]
            held += chunk
        if held:
            yield held.removesuffix("\n") + "\n"

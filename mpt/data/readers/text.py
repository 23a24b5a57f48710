"""Plain text: one long document, or a record for each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.readers.files import CHUNK_CHARACTERS, MAX_RECORD_CHARACTERS, read_chunks
from mpt.errors import InputError


class TextReader(Reader):
    name = "text"
    pattern = re.compile("")
    keys = frozenset({"pack"})

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """The lines that are not blank. Only "\\n" ends a line: U+2028 does not."""
        number, held = 0, ""
        for chunk in read_chunks(file, on_read):
            *lines, held = (held + chunk).split("\n")
            for line in lines:
                number += 1
                if line.strip():
                    yield Record({"text": line}, f"{file}:{number}")
            if len(held) > MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{file}:{number + 1}: a line may have {MAX_RECORD_CHARACTERS:,} characters at most. "
                    "Split it, or set pack: true."
                )
        if held.strip():
            yield Record({"text": held}, f"{file}:{number + 1}")

    def passages(self, file: Path, on_read: OnRead) -> Iterator[str]:
        """The whole text, ending in a newline, cut where tokenizers split anyway: before white space."""
        held = ""
        for chunk in read_chunks(file, on_read):
            if len(held) >= CHUNK_CHARACTERS:
                newline = held.rfind("\n", len(held) // 2)
                cut = len(held[: newline if newline > 0 else held.rfind(" ") + 1].rstrip())
                cut = cut if cut > len(held) // 4 else len(held)
                yield held[:cut]
                held = held[cut:]
            held += chunk
        if held:
            yield held.removesuffix("\n") + "\n"

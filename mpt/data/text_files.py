"""Text as people save it: gzipped or not, UTF-8 or UTF-16, with or without a BOM, any line ending."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mpt.data.files import open_bytes
from mpt.errors import InputError

CHUNK_CHARACTERS = 1 << 16
MAX_RECORD_CHARACTERS = 1 << 24
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes are read as lone surrogates

OnRead = Callable[[int], None]  # told how many more bytes of the file on disk have been read


def read_chunks(file: Path, on_read: OnRead) -> Iterator[str]:
    """The file's text in pieces of bounded size, with every line ending as "\\n"."""
    line, done = 1, 0
    with open_bytes(file) as (stream, raw):
        encoding = _encoding_of(stream.read(4))
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
        while True:
            try:
                chunk = text.read(CHUNK_CHARACTERS)
            except UnicodeDecodeError as error:
                raise InputError(f"{file}: not valid {encoding} text: {error.reason}.") from None
            if not chunk:
                return
            if ("\0" in chunk or not chunk.isascii()) and (bad := NOT_TEXT.search(chunk)):
                line += chunk.count("\n", 0, bad.start())
                cause = "holds a NUL byte, as binary files do" if bad[0] == "\0" else "is in another encoding"
                raise InputError(f"{file}:{line}: this line {cause}. Save the file as UTF-8 text.")
            line += chunk.count("\n")
            on_read(raw.tell() - done)
            done = raw.tell()
            yield chunk


def _encoding_of(head: bytes) -> str:
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if head[:2].count(0) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8-sig"


def read_passages(file: Path, on_read: OnRead) -> Iterator[str]:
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


def read_lines(file: Path, on_read: OnRead) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only "\\n" ends a line: U+2028 does not."""
    number, held = 0, ""
    for chunk in read_chunks(file, on_read):
        *lines, held = (held + chunk).split("\n")
        for line in lines:
            number += 1
            if line.strip():
                yield number, line
        if len(held) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{file}:{number + 1}: a line may have {MAX_RECORD_CHARACTERS:,} characters at most. "
                "Split it, or set pack: true."
            )
    if held.strip():
        yield number + 1, held

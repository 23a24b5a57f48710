"""Finding a source's files, and opening them as bytes or as text, whether gzipped or not."""

import contextlib
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from mpt.data.readers.base import OnRead, Reader
from mpt.data.records.limits import MAX_RECORD_CHARACTERS, check_expansion
from mpt.errors import InputError

CHUNK_CHARACTERS = 1 << 16
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes are read as lone surrogates


def find_files(pattern: str, key: str) -> list[Path]:
    """A file, the visible files under a folder, or a glob's matches, in the order of their names."""
    path = Path(pattern)
    if path.is_file():
        return [path]
    root = glob_root(path)
    rest = "**" if root == path else str(path.relative_to(root))
    names = sorted(glob.glob(rest, root_dir=root, recursive=True))
    files = [root / name for name in names if (root / name).is_file()]
    if not files:
        raise InputError(f"{key}: no file found at {pattern}. Paths are relative to the config file.")
    return files


def glob_root(path: Path) -> Path:
    """Only the part of a path that does not exist is a glob, so a folder may have brackets in its name."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file's content, and the file as it is on disk, whose position tells how much has been read."""
    try:
        with file.open("rb") as raw:
            gzipped = raw.peek(2)[:2] == b"\x1f\x8b"
            yield cast(BinaryIO, gzip.GzipFile(fileobj=raw) if gzipped else raw), raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file}: the gzip data is truncated or damaged ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror or error}") from None


def read_chunks(reader: Reader, file: Path, on_read: OnRead) -> Generator[str, None, None]:
    """The file's text in pieces of bounded size, with every line ending as "\\n"."""
    line, done, characters = 1, 0, 0
    with open_bytes(file) as (stream, raw):
        encoding = reader.source.encoding or json.detect_encoding(stream.read(4))
        stream.seek(0)
        wide = re.search("utf.?(16|32)", encoding.lower())
        text = io.TextIOWrapper(stream, encoding, "surrogatepass" if wide else "surrogateescape")
        while True:
            try:
                chunk = text.read(CHUNK_CHARACTERS)
            except UnicodeError as error:
                raise InputError(
                    f"{file}: not valid {encoding} text: {getattr(error, 'reason', error)}."
                ) from None
            if not chunk:
                return
            if ("\0" in chunk or not chunk.isascii()) and (bad := NOT_TEXT.search(chunk)):
                line += chunk.count("\n", 0, bad.start())
                cause = "holds a NUL byte, as binary files do" if bad[0] == "\0" else "is in another encoding"
                raise InputError(
                    f"{file}:{line}: this line {cause}. Save the file as UTF-8 text, "
                    f"or set {reader.key}.encoding, such as cp1252 for Excel's CSV in western Europe."
                )
            line += chunk.count("\n")
            on_read(raw.tell() - done)
            done = raw.tell()
            chunk = chunk if characters else chunk.removeprefix("\ufeff")
            check_expansion(file, done, characters := characters + len(chunk))
            yield chunk


def read_lines(reader: Reader, file: Path, on_read: OnRead, advice: str) -> Iterator[str]:
    """Every line, ending in "\\n". U+2028 ends no line. `advice` says what to do if one is too long."""
    number, held = 1, ""
    for chunk in read_chunks(reader, file, on_read):
        *lines, held = (held + chunk).split("\n")
        number += len(lines)
        yield from (f"{line}\n" for line in lines)
        if len(held) > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{file}:{number}: a line may have {MAX_RECORD_CHARACTERS:,} characters at most. {advice}."
            )
    if held:
        yield f"{held}\n"

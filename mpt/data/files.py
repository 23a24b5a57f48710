"""Finding a source's files, telling their format, and opening them whether gzipped or not."""

import contextlib
import glob
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from mpt.config.sources import FileSource
from mpt.errors import InputError

UNREAD_SUFFIXES = {
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".xlsx",
    ".npy",
    ".pt",
    ".zip",
    ".zst",
    ".xz",
    ".bz2",
}


def find_files(pattern: str, key: str) -> list[Path]:
    """A file, the visible files under a folder, or a glob's matches, in the order of their names."""
    path = Path(pattern)
    if path.is_file():
        return [path]
    # Only the part that does not exist is a glob, so a folder may have brackets in its name.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    rest = "**" if root == path else str(path.relative_to(root))
    names = sorted(glob.glob(rest, root_dir=root, recursive=True))
    files = [root / name for name in names if (root / name).is_file()]
    if not files:
        raise InputError(f"{key}: no file found at {pattern}. Paths are relative to the config file.")
    return files


def detect_format(source: FileSource, files: list[Path], key: str) -> str:
    formats = (
        {_format_of(file): file for file in files} if source.format == "auto" else {source.format: files[0]}
    )
    if len(formats) > 1:
        names = " and ".join(file.name for file in formats.values())
        raise InputError(
            f"{key}: {source.path} holds files of different formats, such as {names}. "
            f"Choose with a glob such as *.jsonl, or set {key}.format."
        )
    (found,) = formats
    if found in ("idx", "npz") and len(files) > 1:
        raise InputError(f"{key}: {source.path} matches {len(files)} files. Name the one with the inputs.")
    return found


def _format_of(file: Path) -> str:
    name = file.name.lower().removesuffix(".gz")
    suffix = Path(name).suffix
    if suffix in UNREAD_SUFFIXES:
        raise InputError(
            f"{file}: mpt reads IDX, .npz, plain text and JSON, not {suffix}. "
            "Convert it, or load it in a target that returns a Dataset."
        )
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    if suffix == ".npz":
        return "npz"
    return "idx" if re.search(r"(idx\d?|ubyte)$", name) else "text"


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

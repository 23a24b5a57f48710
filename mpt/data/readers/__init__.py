"""File formats. Each is one file in this package and one entry in `READERS`."""

from pathlib import Path

from mpt.config.sources import FileSource
from mpt.data.readers.base import ArrayReader, OnRead, Reader, Record
from mpt.data.readers.files import find_files
from mpt.data.readers.idx import IdxReader
from mpt.data.readers.json import JsonReader
from mpt.data.readers.npz import NpzReader
from mpt.data.readers.text import TextReader
from mpt.errors import InputError

__all__ = ["READERS", "ArrayReader", "OnRead", "Reader", "Record", "TextReader", "find_reader"]

# A file goes to the first reader whose pattern its name matches.
READERS: dict[str, type[Reader]] = {r.name: r for r in (JsonReader, NpzReader, IdxReader, TextReader)}
UNREAD_SUFFIXES = ".csv .tsv .parquet .arrow .xlsx .npy .pt .zip .zst .xz .bz2".split()  # noqa: SIM905


def find_reader(source: FileSource, key: str) -> tuple[Reader, list[Path]]:
    """The reader for a source, and its files. `key` names the source in errors, as in `data.train`."""
    files = find_files(source.path, key)
    formats = {_format_of(f): f for f in files} if source.format == "auto" else {source.format: files[0]}
    if len(formats) > 1:
        names = " and ".join(file.name for file in formats.values())
        raise InputError(
            f"{key}: {source.path} holds files of different formats, such as {names}. "
            f"Choose with a glob such as *.jsonl, or set {key}.format."
        )
    reader = READERS[next(iter(formats))](source, key)
    if isinstance(reader, ArrayReader) and len(files) > 1:
        raise InputError(f"{key}: {source.path} matches {len(files)} files. Name the one with the inputs.")
    reader.refuse_idle_keys()
    return reader, files


def _format_of(file: Path) -> str:
    name = file.name.lower().removesuffix(".gz")
    if (suffix := Path(name).suffix) in UNREAD_SUFFIXES:
        raise InputError(
            f"{file}: mpt reads IDX, .npz, plain text and JSON, not {suffix}. "
            "Convert it, or load it in a target that returns a Dataset."
        )
    return next(reader.name for reader in READERS.values() if reader.pattern.search(name))

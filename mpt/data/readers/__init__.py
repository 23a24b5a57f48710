"""File formats. Each is one file in this package, one entry in `READERS` and one name in `SourceFormat`."""

import re
from pathlib import Path

from mpt.config.sources import FileSource, Reading
from mpt.data.readers.arrow import ArrowReader
from mpt.data.readers.base import ArrayReader, OnRead, Reader, Record
from mpt.data.readers.csv import CsvReader
from mpt.data.readers.files import find_files, glob_root
from mpt.data.readers.folders import data_among, folder_notes, is_litter, splits_among
from mpt.data.readers.hub import HubReader
from mpt.data.readers.idx import IdxReader
from mpt.data.readers.image_folder import ImageFolderReader
from mpt.data.readers.json import JsonReader
from mpt.data.readers.npz import NpzReader
from mpt.data.readers.parquet import ParquetReader
from mpt.data.readers.saved_dataset import SavedDatasetReader
from mpt.data.readers.text import TextReader
from mpt.data.readers.xlsx import XlsxReader
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.units import listed, plural

__all__ = ["READERS", "ArrayReader", "OnRead", "Reader", "Record", "TextReader", "find_reader"]

# A file goes to the first reader whose pattern its name matches.
READERS: dict[str, type[Reader]] = {
    reader.name: reader
    for reader in (
        JsonReader,
        CsvReader,
        XlsxReader,
        ParquetReader,
        ArrowReader,
        SavedDatasetReader,
        HubReader,
        ImageFolderReader,
        NpzReader,
        IdxReader,
        TextReader,
    )
}
UNREAD = re.compile(r"\.(xls|xlsb|ods|npy|pt|pkl|h5|zip|tar|tgz|7z|zst|xz|bz2)$")
# Exports and downloads add these after the suffix that tells the format, as in `a.jsonl-00000-of-00002`.
AFTER_SUFFIX = re.compile(r"(\.gz|\.txt|[-._](part-?)?\d+(-of-\d+)?)*$")


def find_reader(source: FileSource, key: str, reading: Reading | None = None) -> tuple[Reader, list[Path]]:
    """The reader for a source, and its files. `key` names the source in errors, as in `data.train`."""
    path = Path(source.path)
    notes, files = [], []
    if source.hf is not None:
        name = HubReader.name
    elif source.format == "datasets" or (source.format == "auto" and SavedDatasetReader.claims_folder(path)):
        name = SavedDatasetReader.name
    else:
        files = found = find_files(source.path, key)
        if path.is_dir() or path.name in ("*", "**"):
            folder = glob_root(path)
            formats = {file: _format_of(file) for file in found if not is_litter(file, folder)}
            files = data_among(formats, source.format)
            notes = folder_notes(folder, found, files, key)
        name = source.format if source.format != "auto" else _common_format(files, source, key)
    reader = READERS[name](source, key, reading)
    reader.notes += notes
    reader.refuse_idle_keys()
    if len(files) > 1 and not isinstance(reader, ArrayReader):
        files = _files_of_split(reader, files)
    return reader, reader.select(files)


def _files_of_split(reader: Reader, files: list[Path]) -> list[Path]:
    """Return the files of the split that the reader is to read, if their names show several."""
    folder = glob_root(Path(reader.source.path))
    if reader.reading.splits == "join" and reader.source.split is None:
        return files
    splits = splits_among(files, folder, reader.name)
    reader.split_folders = bool(splits)
    if not splits or not reader.picks_split:
        return files
    kept = splits[reader.choose_split(list(splits))]
    if left := sorted(set(files) - set(kept)):
        names = listed(list(dict.fromkeys(file.parts[len(folder.parts)] for file in left)))
        message = (
            f"{reader.key}: left out {plural(len(left), 'file')} outside the split {reader.split}: {names}. "
            f"{reader.key}.split picks another."
        )
        reader.notes.append(Note(severity="info", code="other-splits", message=message))
    return kept


def _common_format(files: list[Path], source: FileSource, key: str) -> str:
    formats = {}
    for file in files:
        if (name := _format_of(file)) is None:
            raise InputError(
                f"{file}: mpt does not read {Path(file.name.removesuffix('.gz')).suffix} files. Unpack it, "
                "save it as CSV, JSON Lines or Parquet, or load it in a target that returns a Dataset."
            )
        formats[name] = file
    if len(formats) > 1:
        names = " and ".join(file.name for file in formats.values())
        raise InputError(
            f"{key}: {source.path} holds files of different formats, such as {names}. "
            f"Choose with a glob such as *.jsonl, or set {key}.format."
        )
    return next(iter(formats))


def _format_of(file: Path) -> str | None:
    name = file.name.lower().removesuffix(".gz")
    if UNREAD.search(name):
        return None
    bare = AFTER_SUFFIX.sub("", name)
    # Only text can have had `.txt` added: `cat.jpg.txt` is a caption.
    readers = [reader for reader in READERS.values() if reader.is_text or not name.endswith(".txt")]
    return next(
        reader.name for reader in readers if reader.pattern.search(name) or reader.pattern.search(bare)
    )

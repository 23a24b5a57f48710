"""Tokens on disk: written once, then memory-mapped by every worker and every later run."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from mpt import cache
from mpt.errors import MptError

FORMAT = 4
FILES = ("tokens", "counted", "ends", "labels", "marks")
MOST_REMARKS = 20


@dataclass
class Tally:
    """How many records something happened to, and the first one's file and line."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count += 1
        self.first = self.first or place


@dataclass
class Summary:
    dtype: str
    tokens: int = 0
    samples: int = 0
    counted: int = 0  # tokens that count in the loss, where not all do
    checksum: int = 0  # of the samples, in the order of writing
    files: dict[str, int] = field(default_factory=dict)  # each one's CRC-32
    labels: dict[str, str] = field(default_factory=dict)  # each one's first place, in order of appearance
    tallies: dict[str, Tally] = field(default_factory=dict)
    remarks: dict[str, Tally] = field(default_factory=dict)


class TokenWriter:
    """Appends to the flat files of one cache entry."""

    def __init__(self, folder: Path, vocabulary: int, stack: contextlib.ExitStack) -> None:
        self.summary = Summary(dtype=np.min_scalar_type(vocabulary - 1).name)
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        self.summary.files = dict.fromkeys(FILES, 0)
        self._mark = hashlib.blake2b(digest_size=8)
        self._label_ids: dict[str, int] = {}

    def extend(self, tokens: np.ndarray, counted: np.ndarray | None = None) -> None:
        self._write("tokens", content := tokens.astype(self.summary.dtype).tobytes())
        self._mark.update(content)
        if counted is not None:
            self._write("counted", counted.tobytes())
            self.summary.counted += int(np.count_nonzero(counted))
        self.summary.tokens += len(tokens)

    def end_sample(self, label: str | None = None, place: str = "", content: bytes | None = None) -> None:
        """Close a sample. Its copies are those with the same tokens, or else with the same `content`."""
        mark = self._mark if content is None else hashlib.blake2b(content, digest_size=8)
        self._write("marks", mark.digest())
        self._mark = hashlib.blake2b(digest_size=8)
        self._write("ends", np.int64(self.summary.tokens).tobytes())
        if label is not None:
            self.summary.labels.setdefault(label, place)
            self._write("labels", np.int64(self._label_ids.setdefault(label, len(self._label_ids))).tobytes())
        self.summary.samples += 1

    def tally(self, what: str, place: str) -> None:
        self.summary.tallies.setdefault(what, Tally()).add(place)

    def remark(self, remark: str, place: str) -> None:
        if remark in self.summary.remarks or len(self.summary.remarks) < MOST_REMARKS:
            self.summary.remarks.setdefault(remark, Tally()).add(place)

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _write(self, name: str, content: bytes) -> None:
        self._files[name].write(content)
        self.summary.files[name] = zlib.crc32(content, self.summary.files[name])
        if name != "marks":  # they follow from the rest
            self.summary.checksum = zlib.crc32(content, self.summary.checksum)


class Tokens:
    """One cache entry. It pickles as its path, so a spawned loader maps the same pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        fields = json.loads((folder / "summary.json").read_bytes())
        if fields.pop("digest") != cache.digest(fields):
            raise ValueError(f"{folder / 'summary.json'} is damaged")
        for name in ("tallies", "remarks"):
            fields[name] = {what: Tally(**tally) for what, tally in fields[name].items()}
        self.summary = Summary(**fields)

    def __reduce__(self) -> tuple[type["Tokens"], tuple[Path]]:
        return Tokens, (self.folder,)

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._map("tokens", self.summary.dtype)

    @cached_property
    def counted(self) -> np.ndarray:
        """Empty where every token counts."""
        return self._map("counted", "bool")

    @cached_property
    def ends(self) -> np.ndarray:
        return self._map("ends", "int64")

    @cached_property
    def labels(self) -> np.ndarray:
        """Positions in `summary.labels`."""
        return self._map("labels", "int64")

    @cached_property
    def marks(self) -> np.ndarray:
        """A hash of each sample."""
        return self._map("marks", "uint64")

    def is_whole(self) -> bool:
        """Return whether every file is as it was written. Mapping them would count as memory."""
        found = dict.fromkeys(FILES, 0)
        for name in FILES:
            with (self.folder / name).open("rb") as stream:
                while block := stream.read(1 << 20):
                    found[name] = zlib.crc32(block, found[name])
        return found == self.summary.files

    def _map(self, name: str, dtype: str) -> np.ndarray:
        file = self.folder / name
        return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)


def cached_tokens(
    files: list[Path], settings: object, vocabulary: int, write: Callable[[TokenWriter], None]
) -> Tokens:
    """The entry for these files and settings. If there is none, one process makes it and the rest wait."""
    folder = cache.cache_dir("tokens") / cache.digest([FORMAT, cache.stamps(files), settings])
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
                if (found := Tokens(folder)).is_whole():
                    return found
            _make(folder, vocabulary, write)
            return Tokens(folder)
    except OSError as error:
        raise MptError(
            f"cannot write tokens to {folder.parent}: {error.strerror or error}. "
            "Free some space, or point MPT_CACHE_DIR at another folder."
        ) from None


def _make(folder: Path, vocabulary: int, write: Callable[[TokenWriter], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with contextlib.ExitStack() as stack:
            writer = TokenWriter(folder, vocabulary, stack)
            write(writer)
            writer.sync()
        # Written last: an entry without it is one whose writer was killed.
        fields = dataclasses.asdict(writer.summary)
        (folder / "summary.json").write_text(json.dumps(fields | {"digest": cache.digest(fields)}))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise

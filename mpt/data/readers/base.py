"""What a reader is: it turns files into records, and knows nothing of what will be learnt from them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpt.config.sources import FieldNames, FileSource
from mpt.errors import InputError

OnRead = Callable[[int], None]  # told how many more bytes of the files on disk have been read
Arrays = tuple[np.ndarray, np.ndarray | None]  # inputs and targets
ARRAY_KEYS = frozenset({"fields.input", "fields.target"})


class Record(NamedTuple):
    fields: dict[str, Any]  # under the file's own names
    place: str  # such as `reviews.jsonl:3`


class Reader(ABC):
    name: ClassVar[str]  # the value of `format` in a config
    pattern: ClassVar[re.Pattern[str]]  # found in the lower-case names of its files, without any .gz
    keys = frozenset({"pack", *(f"fields.{name}" for name in FieldNames.model_fields)}) - ARRAY_KEYS

    def __init__(self, source: FileSource, key: str) -> None:
        self.source = source
        self.key = key

    def records(self, files: Sequence[Path], on_read: OnRead = lambda _: None) -> Iterator[Record]:
        """The records of all files in order, in memory that does not grow with their number."""
        for file in files:
            yield from self.read(file, on_read)

    @abstractmethod
    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """The records of one file. A broken one raises `InputError` with its place."""

    def refuse_idle_keys(self) -> None:
        """Raise if the source sets a key that is not among this format's `keys`."""
        given = [f"fields.{name}" for name in sorted(self.source.fields.model_dump(exclude_defaults=True))]
        given += [name for name in ("labels", "pack") if getattr(self.source, name) is not None]
        if idle := [name for name in given if name not in self.keys]:
            raise InputError(
                f"{self.key}.{idle[0]} does nothing for {self.source.path}, whose format is {self.name}."
            )


class ArrayReader(Reader):
    """A format of whole arrays, which training indexes directly."""

    @abstractmethod
    def load(self, file: Path) -> Arrays: ...

    def arrays(self, files: Sequence[Path]) -> Arrays:
        """Inputs and targets, checked against each other."""
        (file,) = files
        inputs, targets = self.load(file)
        if inputs.ndim == 0 or inputs.size == 0:
            raise InputError(f"{file}: it holds no samples.")
        if inputs.dtype.kind not in "biuf":
            raise InputError(f"{file}: the inputs must be real numbers, not {inputs.dtype}.")
        if targets is not None and targets.shape[:1] != inputs.shape[:1]:
            count = len(targets) if targets.ndim else 1
            raise InputError(
                f"{file}: {len(inputs)} inputs but {count} targets. Each input needs one target."
            )
        return inputs, targets

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        inputs, targets = self.arrays([file])
        for index, row in enumerate(inputs):
            fields = {"input": row} if targets is None else {"input": row, "target": targets[index]}
            yield Record(fields, f"{file}, sample {index}")

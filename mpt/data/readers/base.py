"""What a reader is: it turns files into records, and knows nothing of what will be learnt from them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mpt.config.sources import FieldNames, FileSource, Reading
from mpt.errors import InputError
from mpt.runs.events import Note

OnRead = Callable[[int], None]  # told how many more bytes of the files on disk have been read
Arrays = tuple[np.ndarray, np.ndarray | None]  # inputs and targets
RECORD_KEYS = frozenset(
    {"pack", "ignore", "split", "label_separator"}
    | {f"fields.{name}" for name in FieldNames.model_fields if name != "target"}
)
PREDICTION_KEY = "INPUT"  # names the source of `mpt predict`, which needs no labels
TRAINING_SPLITS = ("train", "trainval")
VALIDATION_SPLITS = ("validation", "val", "valid", "dev", "test", "eval", "holdout", "heldout")
SPLIT = re.compile(
    r"(?<![a-z])(train[-_ +]?(?:val|dev)|train|validation|valid|val|devtest|dev|test|eval|h[oe]ld[-_ ]?out)"
    r"(?:ing|uation|(?<=val)id(?:ation)?|(?<=test)[ab])?(?:[-_ ]?(?:set|data|images))?(?![a-z])"
)
NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def split_named(name: str) -> str | None:
    """Return the split that a name speaks of, such as `test` for `Testing`, `seg_test` or `KDDTest`."""
    found = SPLIT.findall(NEW_WORD.sub("_", name).lower())
    return re.sub(r"[\W_]", "", found[-1]).replace("traindev", "trainval") if found else None


class Record(NamedTuple):
    fields: dict[str, Any]  # under the file's own names
    place: str  # such as `reviews.jsonl:3`
    folder: Path = Path()  # to which the path of an image in it is relative


class Reader(ABC):
    name: ClassVar[str]  # the value of `format` in a config
    title: ClassVar[str]  # as in "read a.jsonl as JSON records"
    pattern: ClassVar[re.Pattern[str]]  # found in the lower-case names of its files, without any .gz
    is_text: ClassVar[bool] = False
    keys = RECORD_KEYS  # of a source, those that this format reads

    def __init__(self, source: FileSource, key: str, reading: Reading | None = None) -> None:
        self.source = source
        self.reading = reading or Reading()
        self.split_folders = False  # whether some of its folders name splits, and so no classes
        self.key = key
        self.split: str | None = None  # where the source has several
        self.notes: list[Note] = []  # on the choice of files
        self.remarks: dict[str, str] = {}  # one sentence for each kind of thing passed over while reading
        self.class_names: dict[str, list[str]] = {}  # by field, where the file declares them

    @property
    def trains(self) -> bool:
        return self.key.startswith("data.train")

    @property
    def picks_split(self) -> bool:
        """Whether files and rows of several splits give one of them. A prediction is made for all."""
        return self.source.split is not None or (self.reading.splits == "pick" and self.key != PREDICTION_KEY)

    def select(self, found: Sequence[Path]) -> list[Path]:
        """The files to read, given those found at the source's path. It is called once, first of all."""
        return list(found)

    def describe(self, files: Sequence[Path]) -> str:
        name = self.source.hf or Path(self.source.path).name
        if self.split:
            return f"the split {self.split} of {name} as {self.title}"
        return f"{name}{f' ({len(files):,} files)' if len(files) > 1 else ''} as {self.title}"

    def choose_split(self, splits: Sequence[str]) -> str:
        """The source's `split`, or else the one that its key suggests."""
        usual = TRAINING_SPLITS if self.trains else VALIDATION_SPLITS
        wanted = usual if self.source.split is None else (self.source.split,)
        alike = [
            name
            for each in wanted
            for name in splits
            if name.lower() == each.lower()
            or (
                SPLIT.fullmatch(name.lower())
                and SPLIT.fullmatch(each.lower())
                and split_named(name) == split_named(each)
            )
        ]
        self.split = next(iter([name for name in wanted if name in splits] + alike), None)
        if self.split is None:
            raise InputError(
                f'{self.key}: {self.source.origin} has no split "{wanted[0]}". '
                f"Set {self.key}.split to one of {', '.join(splits)}."
            )
        return self.split

    def choose_table(self, file: Path, names: Sequence[str], noun: str) -> str:
        """Return the sheet, or the list in a JSON object, that holds the records, of those called `names`."""
        if (subset := self.source.subset) in names:
            return str(subset)
        if subset is None and len(names) == 1:
            return names[0]
        if subset is None and (self.source.split or any(SPLIT.fullmatch(name.lower()) for name in names)):
            return self.choose_split(names)
        raise InputError(
            f"{file}: it has the {noun} {', '.join(names)}. Set {self.key}.subset to one of them."
        )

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
        given += self.source.model_dump(
            exclude_none=True, exclude={"path", "hf", "format", "fields", "weight", "name"}
        )
        if idle := [name for name in given if name not in self.keys]:
            raise InputError(
                f"{self.key}.{idle[0]} does nothing for {self.source.origin}, whose format is {self.name}."
            )


class ArrayReader(Reader):
    """A format of whole arrays, which training indexes directly."""

    def select(self, found: Sequence[Path]) -> list[Path]:
        if len(found) > 1:
            raise InputError(
                f"{self.key}: {self.source.path} matches {len(found)} files. Name the one with the inputs."
            )
        return list(found)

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

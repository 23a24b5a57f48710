"""Class labels: whole numbers are class indices as they stand, and words are numbered in sorted order."""

import difflib
import json
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpt.config import Config
from mpt.data.batches import IGNORE
from mpt.data.records.limits import LONG_LABEL, MAX_LABEL_CHARACTERS
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.units import listed

WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.0*)?")
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|-?inf")


CODE = re.compile(r"(\+|-?0)[0-9]+")  # digits whose spelling a number would lose, as in 007 and +1
NO_CLASS = re.compile(
    r"nan|#?n/a|<na>|null|undefined|\\n|\?|unlabell?ed|#(value!|ref!|div/0!|name\?)|-?\d+,\d+", re.I
)
SEPARATORS = (";", ",", "|", "\n")
WEAK_SEPARATORS = ("&", "+", " and ", " ", "/", "\t")  # which single labels have too
LOOSE = "To take every label for a class as it stands, set data.reading.labels: loose."


def label_name(value: object, loose: bool = False) -> str:
    """Return a label's name. A string such as "003" or "3.0" keeps its spelling, unless `loose`."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    name = unicodedata.normalize("NFC", text.strip())
    index = as_index(name, loose)
    return index if loose or not isinstance(value, str | bytes) or index == str(IGNORE) else name


def as_index(name: str, loose: bool = False) -> str:
    """Return the one spelling of a whole number, for labels that all are numbers: "3.0" is then 3."""
    is_number = WHOLE_NUMBER.fullmatch(name) and (loose or not CODE.fullmatch(name))
    return str(int(name.partition(".")[0])) if is_number else name


def by_class(labels: Mapping[str, tuple[int, str]], classes: Sequence[str]) -> dict[str, tuple[int, str]]:
    """Add up the counts of the labels that spell one class, and keep its first place."""
    merged: dict[str, tuple[int, str]] = {}
    names = set(classes)
    for label, (count, place) in labels.items():
        name = label if label in names else as_index(label)
        earlier, first = merged.get(name, (0, place))
        merged[name] = earlier + count, first
    return merged


def refuse_non_classes(places: Mapping[str, str], samples: int) -> None:
    """Raise if a label stands for a missing one, or for several, given each label's first place."""
    for mark in (*SEPARATORS, *WEAK_SEPARATORS):
        parts = {name: {part.strip() for part in name.split(mark)} - {""} for name in places}
        uses = Counter(part for each in parts.values() for part in each)
        for name, each in parts.items():
            likely = all(uses[part] > 1 for part in each) or each & places.keys()
            if len(each) > 1 and (likely if mark in SEPARATORS else each <= places.keys()):
                raise InputError(
                    f"{places[name]}: the label {json.dumps(name, ensure_ascii=False)} looks like several "
                    f"labels. If it is, give its source label_separator: {json.dumps(mark)}. {LOOSE}"
                )
    # R writes NA for a missing value, and people a dash. Among EU and US, or beside +, they are classes.
    gaps = {"NA": not all(name.isupper() for name in places), "-": "+" not in places}
    for name, place in places.items():
        if NO_CLASS.fullmatch(name) or gaps.get(name):
            raise InputError(
                f'{place}: the label "{name}" is no class. Label that record or remove it, and write a '
                f"fractional number with a point. {LOOSE}"
            )
    if len(places) == samples > 20:
        raise InputError(
            f"{next(iter(places.values()))}: each of the {samples:,} samples has a label of its own, so that "
            f"field is no class. Name the right one, as in fields: {{label: topic}}. {LOOSE}"
        )


def given_names(id2label: object) -> list[str]:
    """The class names of `model.args.id2label`, by index."""
    by_index = {str(index): name for index, name in id2label.items()} if isinstance(id2label, Mapping) else {}
    if not by_index or set(by_index) != set(map(str, range(len(by_index)))):
        raise InputError("model.args.id2label must number the classes from 0, as in {0: bad, 1: good}.")
    return [label_name(by_index[str(index)]) for index in range(len(by_index))]


@dataclass(frozen=True)
class Classes:
    names: list[str]  # by class index
    unused: list[str]
    given: bool = False  # the user numbered them, so a label may be a name or an index

    @classmethod
    def of(cls, places: Mapping[str, str], samples: int, known: Sequence[str] = ()) -> "Classes":
        """From the training labels, each with the place where it first appears.

        `known` is the order of a pretrained head, which is kept if it has the same names.
        """
        are_words = not all(map(NUMBER.fullmatch, places)) or any(map(CODE.fullmatch, places))
        if not are_words:
            firsts: dict[str, str] = {}
            for name, place in places.items():
                firsts.setdefault(as_index(name), place)
            places = firsts
        if len(places) == 1:
            ((name, place),) = places.items()
            raise InputError(f'{place}: every sample has the label "{name}". A classifier needs two classes.')
        if are_words:
            order = {name.lower(): index for index, name in enumerate(known)}
            same = set(order) == {name.lower() for name in places}
            return cls(sorted(places, key=lambda name: (order[name.lower()] if same else 0, name)), [])
        for name, place in places.items():
            if not name.isdigit() or int(name) >= max(samples, 1000):
                raise InputError(
                    f"{place}: the label {name} is out of range for a class. Number the classes from 0, "
                    "or name them with words. To predict a quantity, set loss: mse and give the data "
                    "as an .npz file or a Dataset."
                )
        names = [str(index) for index in range(max(map(int, places)) + 1)]
        return cls(names, [name for name in names if name not in places])

    def indices(self, places: Mapping[str, str]) -> np.ndarray:
        """The class index of each label of `places`, in its order."""
        index = {name: position for position, name in enumerate(self.names)}
        numbers: dict[str, int] = {}  # what a whole number stands for, however it is spelled
        if self.given or all(map(NUMBER.fullmatch, index)):
            numbers = {str(position): position for position in index.values() if self.given}
            numbers |= {as_index(name): position for name, position in index.items()}
        for name, place in places.items():
            if name not in index and as_index(name) not in numbers:
                raise InputError(
                    f'{place}: the label "{name}" is not among the {len(self.names)} classes of the training '
                    f"data ({listed(self.names)})."
                )
        return np.array([index[n] if n in index else numbers[as_index(n)] for n in places], np.int64)

    def notes(self) -> list[Note]:
        notes = []
        if self.unused:
            message = (
                f"The labels run to {self.names[-1]}, which makes {len(self.names)} classes, "
                f"but no training sample has {listed(self.unused)}. Classes are numbered from 0."
            )
            notes.append(Note(severity="warning", code="unused-classes", message=message))
        if len({name.lower() for name in self.names}) < len(self.names):
            message = f"Some labels differ only in case, and count as separate classes: {listed(self.names)}."
            notes.append(Note(severity="warning", code="label-case", message=message))
        words = [name for name in self.names if not NUMBER.fullmatch(name)]
        if 0 < len(words) < len(self.names):
            message = (
                f'The labels mix numbers with words such as "{words[0]}", so all are taken as words '
                f"and numbered in this order: {listed(self.names)}."
            )
            notes.append(Note(severity="warning", code="mixed-labels", message=message))
        return notes


class LabelIndex:
    """Numbers the labels of one run's sources. The first source, its training data, settles the classes."""

    def __init__(self, config: Config, known: Sequence[str] = (), names: list[str] | None = None) -> None:
        """`known` are the classes of a pretrained head; `names` are those that a run was trained on."""
        self._config, self._known = config, known
        self._given = config.model.args.get("id2label") if config.model.hf else None
        self._classes = Classes(names, [], self._given is not None) if names else None
        self._loose = config.data.reading.labels == "loose"
        self._foreseen: dict[str, str] = {}
        self._foreseen_samples = 0
        self.notes: list[Note] = []

    @property
    def names(self) -> list[str] | None:
        return self._classes.names if self._classes else None

    def declare(self, names: Sequence[str]) -> None:
        """Take the classes that a file declares, in its order, unless the model or the config has its own."""
        names = [label_name(name, self._loose) for name in names]
        head_has_them = {name.lower() for name in self._known} == {name.lower() for name in names}
        if self._classes is None and self._given is None and not head_has_them:
            self._classes = Classes(names, [], given=True)

    def foresee(self, places: Mapping[str, str], samples: int) -> None:
        """Take in the labels of one of several training sources, before any of them is numbered."""
        self._foreseen = dict(places) | self._foreseen
        self._foreseen_samples += samples

    def foresee_targets(self, targets: np.ndarray, file: str) -> None:
        """Do the same for an array file, if its targets may be classes."""
        if targets.size == len(targets) and targets.dtype.kind in "iuUS":
            names = {label_name(value, self._loose) for value in np.unique(targets)} - {str(IGNORE)}
            self.foresee(dict.fromkeys(sorted(names), file), len(targets))

    def indices(self, places: Mapping[str, str], samples: int) -> np.ndarray:
        if self._classes is None and self._given is not None:
            self._classes = Classes(
                [label_name(n, self._loose) for n in given_names(self._given)], [], given=True
            )
        if self._classes is None:
            every, samples = self._foreseen | dict(places), max(samples, self._foreseen_samples)
            if not self._loose and not all(map(NUMBER.fullmatch, every)):
                refuse_non_classes({n: at for n, at in every.items() if n not in self._known}, samples)
            self._classes = Classes.of(every, samples, self._known)
            self.notes += self._classes.notes()
        return self._classes.indices(places)

    def targets(self, targets: np.ndarray, file: str) -> np.ndarray:
        """An array file's targets, checked, and as class indices where the run classifies."""
        words, loss = targets.dtype.kind in "US", self._config.loss
        if not words and targets.dtype.kind not in "biuf":
            raise InputError(f"{file}: the targets must be real numbers or words, not {targets.dtype}.")
        if words and (long := np.char.str_len(targets) > MAX_LABEL_CHARACTERS).any():
            raise InputError(f"{file}, sample {np.argwhere(long)[0][0]}: the target {LONG_LABEL}.")
        if loss == "bce" and not words and (wrong := ~((targets >= 0) & (targets <= 1))).any():
            sample = np.argwhere(wrong)[0][0]
            raise InputError(
                f"{file}, sample {sample}: bce needs targets from 0 to 1, not {targets[wrong][0]}."
            )
        classifies = self._config.step is None and loss in (None, "cross_entropy")
        if targets.size != len(targets) or not (words or classifies):
            return targets
        targets = targets.reshape(-1) if targets.dtype.kind != "b" else targets.reshape(-1).astype(np.int64)
        values, firsts, positions = np.unique(targets, return_index=True, return_inverse=True)
        names = [label_name(value, self._loose) for value in values]
        places = {name: f"{file}, sample {first}" for name, first in zip(names, firsts, strict=True)}
        places.pop(str(IGNORE), None)
        if self._classes is None:
            counts = dict(zip(names, np.bincount(positions).tolist(), strict=True))
            self.notes += label_warnings({name: (counts[name], places[name]) for name in places})
        index = dict(zip(places, self.indices(places, len(targets)), strict=True))
        return np.array([index.get(name, IGNORE) for name in names], np.int64)[positions]


def label_warnings(labels: Mapping[str, tuple[int, str]]) -> Iterator[Note]:
    """Warnings of labels that look like slips, given each label's count and first place."""
    total = sum(count for count, _ in labels.values())
    if len(labels) > max(total / 2, 20):
        message = f"{total:,} training samples have {len(labels):,} different labels. Is that field a class?"
        yield Note(severity="warning", code="many-labels", message=message)
        return
    commonest = sorted(labels, key=lambda name: -labels[name][0])
    typical = statistics.median(labels[name][0] for name in commonest[:-1] or commonest) if labels else 0
    for name in commonest[:0:-1][:5]:
        count, place = labels[name]
        common = [other for other in commonest if labels[other][0] >= 5 * count]
        rivals = [other for other in commonest[: commonest.index(name)] if other.lower() != name.lower()]
        if tag := re.fullmatch("[BIESLU](-.+)", name):  # the tags of one entity differ by a letter
            common = [other for other in common if other[1:] != tag[1]]
        meant = _meant(name, rivals, common)
        if meant or (count == 1 and typical >= 10):
            advice = f'If it means "{meant}", correct it.' if meant else "Correct it if it is a slip."
            message = (
                f'The label "{name}" is a class of its own, with {count:,} of {total:,} samples '
                f"(first at {place}). {advice}"
            )
            yield Note(severity="warning", code="stray-label", message=message)


def _meant(name: str, rivals: list[str], common: list[str]) -> str | None:
    """A commoner label that differs only in punctuation, or a far commoner one that differs by a typo."""
    if NUMBER.fullmatch(name):
        return None

    def bare(label: str) -> str:
        return re.sub(
            r"""[\s.,;:!?'"_]|(?<=\w)-(?=\w)|\u200b""", "", unicodedata.normalize("NFKC", label).lower()
        )

    if same := [other for other in rivals if bare(other) == bare(name)]:
        return same[0]
    # `toxic` is no typo of `nontoxic`, nor is `class_11` of `class_1`.
    near = [o for o in common if o in rivals and abs(len(o) - len(name)) < 2 and not any(map(str.isdigit, o))]
    return next(iter(difflib.get_close_matches(name, near, 1, 0.8)), None)

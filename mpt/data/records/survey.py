"""What a source's records hold besides what is read, and warnings where that looks like a mistake."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from mpt.config.sources import FieldNames
from mpt.data.records.fields import folded
from mpt.data.records.kinds import Kind
from mpt.runs.events import Note

MOST_FIELDS = 100
MOST_FRACTIONS = 20_000  # codes such as 250.01 are classes, but a quantity may have a value for each record
MOST_CLASSES = 20  # a field with no more values than this may be a label
SENTENCE_CHARACTERS = 30

FRACTION = re.compile(r"[+-]?\d*\.(?!0+$)\d+(e[+-]?\d+)?")
LABEL_NAMES = re.compile(r"label|class|categor|sentiment|target|rating|stars|intent|emotion|verdict|^y$")
CONTENT_NAMES = re.compile(
    r"(answer|response|reply|question|context|history|summary|solution|reasoning|rationale|caption"
    r"|hypothesis|premise|passage|choice|option|sentence|translation|text_pair|text_b|negative|tool|weight|loss_mask)s?_?\d*"
)
METADATA_NAMES = re.compile(
    r"(^|[_ ])(ids?|idx|index|uuid|hash|url|link|source|origin|dataset|subset|set|split|lang|language|license"
    r"|meta|metadata|date|time|timestamp|at|year|author|title|name|path|file|filename|version|dump|model)$"
)
# The model is meant to see these, so a record that has one unread is refused.
INPUT_NAMES = re.compile(
    r"system(_prompt)?|history|inputs?|context|tools|documents|(rejected_)?(image|video|audio)s"
    r"|text_pair|text_b|sentence_?2|hypothesis|neg|(hard_)?negatives?(_?\d+|_messages)?"
)
# Data sets often carry these beside fields that say the same.
COPIES: dict[Kind, tuple[str, ...]] = {
    "messages": ("text", "prompt"),
    "completion": ("text",),
    "preference": ("text", "messages"),
    "image": ("text", "caption"),
}


@dataclass
class IgnoredField:
    first: str = ""  # the place of its first value that is not empty
    count: int = 0
    sentences: int = 0
    values: list[str] = field(default_factory=list)  # up to one more than MOST_CLASSES

    def add(self, value: Any, place: str) -> None:
        if value is None or (isinstance(value, str | list | dict) and not value):
            return
        self.first = self.first or place
        self.count += 1
        if isinstance(value, str) and len(value) >= SENTENCE_CHARACTERS and " " in value:
            self.sentences += 1
        elif (
            len(self.values) <= MOST_CLASSES
            and isinstance(value, str | int | float)
            and str(value) not in self.values
        ):
            self.values.append(str(value))

    @property
    def holds_classes(self) -> bool:
        return not self.sentences and 2 <= len(self.values) <= min(MOST_CLASSES, self.count // 2)


@dataclass
class Survey:
    """What one pass over all records found. Its size does not grow with their number."""

    records: int = 0
    with_pictures: int = 0  # of them
    used: dict[str, str] = field(default_factory=dict)  # the standard name of each field that was read
    ignored: dict[str, IgnoredField] = field(default_factory=dict)
    labels: dict[str, tuple[int, str]] = field(default_factory=dict)  # each one's count and first place
    remarks: list[str] = field(default_factory=list)  # of the reader

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Survey":
        survey = cls(**saved)
        survey.ignored = {name: IgnoredField(**found) for name, found in saved["ignored"].items()}
        return survey

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def add(self, record: dict[str, Any], columns: dict[str, str], labels: Any, place: str) -> None:
        self.records += 1
        for name, key in columns.items():
            self.used[key] = name
        if len(record) > len(columns):
            for key, value in record.items():
                if key not in columns.values() and (key in self.ignored or len(self.ignored) < MOST_FIELDS):
                    (self.ignored.get(key) or self.ignored.setdefault(key, IgnoredField())).add(value, place)
        for label in [labels] if isinstance(labels, str) else labels or ():
            if len(self.labels) >= MOST_FRACTIONS and FRACTION.fullmatch(label):
                continue
            count, first = self.labels.get(label, (0, place))
            self.labels[label] = count + 1, first

    def field_warnings(self, key: str, kind: Kind, ignore: Collection[str], guessed: bool) -> Iterator[Note]:
        """A warning for each ignored field that looks as if it were meant to be learnt.

        `guessed` says that the records chose the task, and so a label would have made it another.
        """
        for name, found in self.ignored.items():
            if not found.count or folded(name) in (*map(folded, ignore), *COPIES.get(kind, ())):
                continue
            if doubt := self._doubt(name, found, kind, guessed):
                message = (
                    f'{key}: the field "{name}" is not trained on (first at {found.first}). {doubt} '
                    f"If it is not needed, set {key}.ignore: [{name}]."
                )
                yield Note(severity="warning", code="field-ignored", message=message)

    def _doubt(self, name: str, found: IgnoredField, kind: Kind, guessed: bool) -> str | None:
        plain = folded(name)
        standard = next(
            iter(difflib.get_close_matches(plain, [*FieldNames.model_fields, "tools"], 1, 0.8)), None
        )
        values = sorted(set(map(folded, found.values)))
        if plain == "split" and "train" in values and not all(each.startswith("train") for each in values):
            return f"Records of every split ({', '.join(values)}) are read, under data.reading.splits: join."
        if kind in ("completion", "messages") and values == ["false", "true"]:
            return "Every answer is learnt, whether this is true or false."
        if METADATA_NAMES.search(plain) and not (kind == "text" and LABEL_NAMES.search(plain)):
            return None
        if standard == "label" or LABEL_NAMES.search(plain) or (kind == "text" and found.holds_classes):
            if kind == "text" and guessed:
                return (
                    "It looks like a label, and without one a language model is trained. "
                    f"For a classifier, set fields: {{label: {name}}}."
                )
            if kind in ("completion", "messages") and standard == "label":
                return "Every answer is learnt, whatever its label."
            if not found.sentences:
                return None
        if plain in ("chosen", "rejected"):
            return "To learn preferences, give prompt, chosen and rejected, and set model.task: dpo."
        if standard and standard != plain and standard not in self.used.values():
            return f'If it is the {standard}, rename it to "{standard}".'
        if standard or CONTENT_NAMES.fullmatch(plain) or 2 * found.sentences > found.count:
            return f"The model sees only {' and '.join(self.used)}, so join it to that, or use `fields`."
        return None

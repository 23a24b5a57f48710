"""Matching a source's records to a layout, and reading each record by it."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from mpt.config.sources import FieldNames, FileSource, Reading
from mpt.data.records.conversations import with_tool_turns, with_weights
from mpt.data.records.fields import as_text_or_messages, folded, split_labels
from mpt.data.records.kinds import BadRecord, Kind
from mpt.data.records.labels import label_name
from mpt.data.records.layouts import COMPLETION, LAYOUTS, PROMPTED_CHAT, TEXTS, Layout, Values
from mpt.data.records.pictures import as_pictures, with_pictures
from mpt.runs.units import listed

KNOWN_KEY_SETS = 256  # records with more different sets of keys than this are matched each time
NUMBERED = re.compile(r"_\d+$")  # a layout's `negative_N` stands for negative_1, negative_2 and so on


class Shape:
    """Which fields of a source's records are read, and as what.

    Fields in the source's `ignore`, or in `hidden`, count as absent. Without `answers`, a record may
    lack its label or completion, as the input of a prediction does. With `pictures`, a conversation
    may have images.
    """

    def __init__(
        self,
        layout: Layout,
        source: FileSource,
        reading: Reading,
        answers: bool = True,
        hidden: Collection[str] = (),
        pictures: bool = False,
    ) -> None:
        self.layout, self.kind = layout, layout.kind
        self._source, self._reading, self._answers = source, reading, answers
        self._names, self._aliases = source.fields, layout.aliases
        self._ignore = set(map(folded, [*(source.ignore or ()), *hidden]))
        left_out = layout.further if reading.fields == "basic" else ()
        self._checks = {name: check for name, check in layout.checks.items() if name not in left_out}
        self.pictures = pictures and layout.kind == "messages" and reading.fields == "all"
        self._checks |= {"image": as_pictures} if self.pictures else {}
        self._needed = [*layout.inputs, *(layout.answers if answers else ())]
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}

    @classmethod
    def of(
        cls,
        first: dict[str, Any],
        source: FileSource,
        reading: Reading,
        *,
        answers: bool = True,
        kinds: Sequence[Kind] = (),
        pictures: bool = False,
    ) -> "Shape":
        """Return the shape of a source's first record. Where several layouts fit, one of `kinds` is taken."""
        mapped = set(source.fields.model_dump(exclude_defaults=True))
        # `labels` holds classes in many data sets, and the tokens to learn in those that are tokenized.
        lists = [key for key, value in first.items() if folded(key) == "labels" and isinstance(value, list)]
        lists = lists if "input_ids" in first or reading.fields == "basic" else []
        layouts = [layout for layout in LAYOUTS if layout.basic or reading.fields == "all"]
        for layout in sorted(layouts, key=lambda layout: layout.kind not in kinds):
            hidden = () if "label" in mapped or layout.kind == "tokens" else lists
            shape = cls(layout, source, reading, answers, hidden, pictures)
            if layout is COMPLETION and pictures:
                chat = cls(PROMPTED_CHAT, source, reading, answers, shape._ignore, pictures)
                shape = chat if "image" in chat.columns(first) else shape
            columns = shape.columns(first)
            if mapped <= {*layout.checks, *shape._checks} and set(shape._needed) <= set(columns):
                if not shape._fits(first):
                    continue
                if layout is COMPLETION and _holds_messages(first[columns["prompt"]]):
                    return cls(PROMPTED_CHAT, source, reading, answers, shape._ignore, pictures)
                return shape
        raise BadRecord(_no_layout(list(first), source.fields, mapped))

    def with_layout(self, layout: Layout) -> "Shape":
        """Return the shape that reads the same columns by another layout."""
        shape = Shape(layout, self._source, self._reading, self._answers, self._ignore, self.pictures)
        shape._aliases = self._aliases
        return shape

    def columns(self, record: dict[str, Any]) -> dict[str, str]:
        """The record's own name for each standard name that it has, of those that this shape reads."""
        keys = tuple(record)
        if (found := self._columns.get(keys)) is None:
            found = {}
            for name in self._checks:
                taken = found.values() if self._aliases else ()
                if (key := self._column(name, [key for key in keys if key not in taken])) is not None:
                    found[name] = key
            for key in keys:
                if NUMBERED.sub("_N", folded(key)) in self._checks.keys() - {folded(key)}:
                    found |= (
                        {} if folded(key) in self._ignore or key in found.values() else {folded(key): key}
                    )
            if len(self._columns) < KNOWN_KEY_SETS:
                self._columns[keys] = found
        return found

    def read(self, record: dict[str, Any], folder: Path = Path()) -> Values:
        """The fields of this shape's kind, checked. An image's path is taken as relative to `folder`."""
        values = self._values(record)
        if isinstance(values.get("image"), Path):
            values["image"] = folder / values["image"]
        if self._reading.labels == "loose" and isinstance(values.get("label"), str):
            values["label"] = label_name(values["label"], loose=True)
        fields = self.layout.convert(values)
        for name in ("messages", "prompt", "chosen", "rejected"):
            if isinstance(fields.get(name), list) and self._reading.fields == "all":
                fields[name] = with_tool_turns(fields[name])
        if self.pictures:
            fields["messages"] = with_pictures(fields["messages"], values.get("image", ()), folder)
        if "messages" in fields and self._reading.turns == "marked":
            fields["messages"] = with_weights(fields["messages"])
        return fields

    def _fits(self, first: dict[str, Any]) -> bool:
        try:
            return self.layout.fits is None or self.layout.fits(self._values(first))
        except BadRecord:
            return False

    def _values(self, record: dict[str, Any]) -> Values:
        columns, values = self.columns(record), {}
        for name in self._checks | columns:
            check = self._checks.get(name) or self._checks[NUMBERED.sub("_N", name)]
            value = record[columns[name]] if name in columns else None
            if name not in self._needed and (value is None or (isinstance(value, str) and not value.strip())):
                continue
            if name not in columns:
                raise BadRecord(
                    f'the field "{self._wanted(name)}" is missing, though the first record has it'
                )
            try:
                if name == "label" and (self._source.label_separator or self._reading.labels == "written"):
                    value = split_labels(value, self._source.label_separator)
                values[name] = check(value)
            except BadRecord as fault:
                raise BadRecord(f'the field "{columns[name]}" {fault}') from None
        return values

    def _wanted(self, name: str) -> str:
        return getattr(self._names, name, None) or name

    def _column(self, name: str, keys: Iterable[str]) -> str | None:
        wanted = self._wanted(name)
        taken = {
            folded(given) for other, given in self._names if given not in (None, other) and other != name
        }
        keys = [
            key
            for key in keys
            if folded(key) not in self._ignore and (wanted != name or folded(key) not in taken)
        ]
        if wanted in keys and not self.layout.only_aliases:
            return wanted
        plural = (f"{name}s",) if name == "label" or (name == "image" and self.pictures) else ()
        aliases = self._aliases.get(name, plural) if wanted == name else ()
        for spelling in aliases if self.layout.only_aliases else (folded(wanted), *aliases):
            alike = [key for key in keys if folded(key) == spelling]
            if len(alike) > 1:
                raise BadRecord(f'both "{alike[0]}" and "{alike[1]}" may be the {name}. Choose with `fields`')
            if alike:
                return alike[0]
        return None


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, str) and isinstance(as_text_or_messages(value), list)
    )


def _no_layout(keys: list[str], names: FieldNames, mapped: set[str]) -> str:
    has = f"the record has the fields {listed([key[:40] for key in keys], 12) or '(none)'}"
    given = {name: getattr(names, name) for name in sorted(mapped)}
    if absent := [name for name in given.values() if folded(name) not in map(folded, keys)]:
        close = difflib.get_close_matches(absent[0], keys, 1)
        return f'{has}, but `fields` asks for "{absent[0]}"' + (
            f'. Write "{close[0]}" if that is meant' if close else ""
        )
    usual = [
        layout for layout in LAYOUTS[: LAYOUTS.index(TEXTS) + 1] if layout.basic or layout.kind == "tagged"
    ]
    forms = dict.fromkeys(" and ".join([*layout.inputs, *layout.answers]) for layout in reversed(usual))
    lines = "".join(f"\n  {form}" for form in forms)
    if mapped:
        needs = [" and ".join([*each.inputs, *each.answers]) for each in usual if mapped <= set(each.checks)]
        lacking = f"without {needs[-1]}" if needs else f"beside {' and '.join(list(given)[1:])}"
        advice = f"fields.{min(mapped)} does nothing {lacking}"
    else:
        advice = (
            "Map other names, as in fields: {text: body} or {prompt: question, completion: answer}. "
            "A table needs a header in its first row"
        )
    return f"{has}, but mpt needs one of these:{lines}\n{advice}"

"""Matching a source's records to a layout, and reading each record by it."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from mpt.config.sources import FieldNames
from mpt.data.records.fields import as_text_or_messages, folded
from mpt.data.records.kinds import BadRecord, Kind
from mpt.data.records.layouts import ALPACA, COMPLETION, LAYOUTS, PLAIN_ALPACA, PROMPTED_CHAT, Layout, Values
from mpt.runs.units import listed

KNOWN_KEY_SETS = 256  # records with more different sets of keys than this are matched each time


class Shape:
    """Which fields of a source's records are read, and as what.

    `names` maps standard names to the file's. Fields in `ignore` count as absent. Without `answers`,
    a record may lack its label or completion, as the input of a prediction does.
    """

    def __init__(
        self, layout: Layout, names: FieldNames, ignore: Collection[str] = (), answers: bool = True
    ) -> None:
        self.layout, self.kind = layout, layout.kind
        self._names, self._ignore, self._answers = names, set(map(folded, ignore)), answers
        self._checks = layout.checks
        self._needed = [*layout.inputs, *(layout.answers if answers else ())]
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}

    @classmethod
    def of(
        cls,
        first: dict[str, Any],
        names: FieldNames,
        ignore: Collection[str] = (),
        *,
        answers: bool = True,
        kinds: Sequence[Kind] = (),
    ) -> "Shape":
        """The shape of a source's first record. Where it fits several layouts, one of `kinds` is taken."""
        mapped = set(names.model_dump(exclude_defaults=True))
        # `labels` holds a class in many data sets, and a list of tokens or tags in others.
        lists = [key for key, value in first.items() if folded(key) == "labels" and isinstance(value, list)]
        hidden = [*ignore, *(() if "label" in mapped else lists)]
        for layout in sorted(LAYOUTS, key=lambda layout: layout.kind not in kinds):
            shape = cls(layout, names, hidden, answers)
            columns = shape.columns(first)
            if mapped <= set(layout.checks) and set(shape._needed) <= set(columns):
                if layout is COMPLETION and _holds_messages(first[columns["prompt"]]):
                    return shape.with_layout(PROMPTED_CHAT)
                return shape
        raise BadRecord(_no_layout(list(first), names, mapped))

    def with_layout(self, layout: Layout) -> "Shape":
        return Shape(layout, self._names, self._ignore, self._answers)

    @property
    def needs_no_template(self) -> bool:
        """Whether `without_template` can read these conversations as plain text."""
        return self.layout is ALPACA

    def without_template(self) -> "Shape":
        return self.with_layout(PLAIN_ALPACA)

    def columns(self, record: dict[str, Any]) -> dict[str, str]:
        """The record's own name for each standard name that it has, of those that this shape reads."""
        keys = tuple(record)
        if (found := self._columns.get(keys)) is None:
            found = {name: key for name in self._checks if (key := self._column(name, keys)) is not None}
            if len(self._columns) < KNOWN_KEY_SETS:
                self._columns[keys] = found
        return found

    def read(self, record: dict[str, Any], folder: Path = Path()) -> Values:
        """The fields of this shape's kind, checked. An image's path is taken as relative to `folder`."""
        columns, values = self.columns(record), {}
        for name, check in self._checks.items():
            value = record[columns[name]] if name in columns else None
            if name not in self._needed and (value is None or (isinstance(value, str) and not value.strip())):
                continue
            if name not in columns:
                raise BadRecord(
                    f'the field "{self._wanted(name)}" is missing, though the first record has it'
                )
            try:
                values[name] = check(value)
            except BadRecord as fault:
                raise BadRecord(f'the field "{columns[name]}" {fault}') from None
        if isinstance(values.get("image"), Path):
            values["image"] = folder / values["image"]
        return self.layout.convert(values)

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
        if wanted in keys:
            return wanted
        for spelling in (folded(wanted), *(["labels"] if wanted == "label" else ())):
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
    forms = dict.fromkeys(" and ".join([*layout.inputs, *layout.answers]) for layout in reversed(LAYOUTS))
    lines = "".join(f"\n  {form}" for form in forms)
    if mapped:
        needs = [
            " and ".join([*each.inputs, *each.answers]) for each in LAYOUTS if mapped <= set(each.checks)
        ]
        lacking = f"without {needs[-1]}" if needs else f"beside {' and '.join(list(given)[1:])}"
        advice = f"fields.{min(mapped)} does nothing {lacking}"
    elif {"instruction", "response"} <= set(map(folded, keys)):
        context = "input: context, " if "context" in map(folded, keys) else ""
        advice = f"Map other names, as in fields: {{{context}output: response}}"
    else:
        advice = (
            "Map other names, as in fields: {text: body} or {prompt: question, completion: answer}. "
            "A table needs a header in its first row"
        )
    return f"{has}, but mpt needs one of these:{lines}\n{advice}"

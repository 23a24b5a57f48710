"""The kinds of record, known by their fields, and the checks of those fields."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from mpt.config.sources import FieldNames
from mpt.data.labels import label_name

Kind = Literal["text", "labelled", "completion", "messages"]
Span = tuple[int, int]  # of characters
Message = dict[str, Any]

# A record is of the first kind whose fields it has.
FIELDS: dict[Kind, tuple[str, ...]] = {
    "messages": ("messages",),
    "completion": ("prompt", "completion"),
    "labelled": ("label", "text"),
    "text": ("text",),
}


class BadRecord(Exception):
    """What is wrong with one record. Its reader adds the file and the line."""


@dataclass(slots=True)
class Example:
    text: str
    counted: list[Span] | None = None  # None: all of it
    label: str | None = None


@dataclass(frozen=True)
class Shape:
    """Which fields of a source's records are read, and as what."""

    kind: Kind
    names: FieldNames

    @classmethod
    def of(cls, first: dict[str, Any], names: FieldNames) -> "Shape":
        """The shape of a source's first record, which all the others must have."""
        return cls(_kind_of(first, names), names)

    def read(self, record: dict[str, Any]) -> dict[str, Any]:
        """The fields of this shape, checked, under their standard names."""
        checks = {"label": _label, "messages": _messages}
        return {
            name: checks.get(name, _string)(record, getattr(self.names, name)) for name in FIELDS[self.kind]
        }


def _kind_of(record: dict[str, Any], fields: FieldNames) -> Kind:
    mapped = {name for name, value in fields if value not in (name, None)}
    for kind, names in FIELDS.items():
        if mapped <= set(names) and all(getattr(fields, name) in record for name in names):
            return kind
    wanted = " and ".join(f'"{getattr(fields, name)}"' for name in sorted(mapped))
    raise BadRecord(
        f"the record has the fields {', '.join(record) or '(none)'}, but mpt needs text, text and label, "
        "prompt and completion, or messages. "
        + (f"`fields` asks for {wanted}" if mapped else "Map other names, as in fields: {text: body}")
    )


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise BadRecord(f'the field "{name}" is missing, though the first record has it')
    return record[name]


def _string(record: dict[str, Any], name: str) -> str:
    value = _field(record, name)
    if not isinstance(value, str):
        raise BadRecord(f'the field "{name}" must be a string, not {shown(value)}')
    return value


def _label(record: dict[str, Any], name: str) -> str:
    value = _field(record, name)
    usable = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    if not usable or not label_name(value):
        raise BadRecord(f'the field "{name}" must be one number or word, not {shown(value)}')
    return label_name(value)


def _messages(record: dict[str, Any], name: str) -> list[Message]:
    messages = _field(record, name)
    if not isinstance(messages, list):
        raise BadRecord(f'the field "{name}" must be a list of messages, not {shown(messages)}')
    for number, message in enumerate(messages, 1):
        whole = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not whole or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise BadRecord(f'message {number} needs a "role" and a "content", as strings: {shown(message)}')
    return [message | {"role": message["role"].strip().lower()} for message in messages]


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."

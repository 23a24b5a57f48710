"""The four kinds of record, each brought to one form: a text, the parts of it that count, and a label."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mpt.config.sources import FieldNames
from mpt.data.labels import label_name

Kind = Literal["text", "labelled", "completion", "messages"]
Span = tuple[int, int]  # of characters
Message = dict[str, Any]


class BadRecord(Exception):
    """What is wrong with one record. Its reader adds the file and the line."""


@dataclass(slots=True)
class Example:
    text: str
    counted: list[Span] | None = None  # None: all of it
    label: str | None = None


def kind_of(record: Any, fields: FieldNames) -> Kind:
    _require_object(record)
    mapped = {name for name, value in fields if value not in (name, None)}
    kinds: list[tuple[Kind, set[str]]] = [
        ("messages", {"messages"}),
        ("completion", {"prompt", "completion"}),
        ("labelled", {"text", "label"}),
        ("text", {"text"}),
    ]
    for kind, names in kinds:
        if mapped <= names and all(getattr(fields, name) in record for name in names):
            return kind
    wanted = " and ".join(f'"{getattr(fields, name)}"' for name in sorted(mapped))
    raise BadRecord(
        f"the record has the fields {', '.join(record) or '(none)'}, but mpt needs text, text and label, "
        "prompt and completion, or messages. "
        + (f"`fields` asks for {wanted}" if mapped else "Map other names, as in fields: {text: body}")
    )


def example_of(
    record: Any, kind: Kind, fields: FieldNames, render: Callable[[list[Message]], Example]
) -> Example:
    _require_object(record)
    if kind == "messages":
        example = render(_messages(record, fields.messages))
    elif kind == "completion":
        prompt, completion = _string(record, fields.prompt), _string(record, fields.completion)
        text = prompt + completion
        example = Example(text, [(len(prompt), len(text))]) if completion.strip() else Example("")
    else:
        label = _label(record, fields.label) if kind == "labelled" else None
        example = Example(_string(record, fields.text), label=label)
    if not example.text.isascii():
        try:
            example.text.encode()
        except UnicodeEncodeError as error:
            half = ascii(example.text[error.start])
            raise BadRecord(f"the text holds {half}, which is half of a character. Remove it") from None
    return example


def _require_object(record: Any) -> None:
    if not isinstance(record, dict):
        raise BadRecord(f'a record must be an object, such as {{"text": ...}}, not {_shown(record)}')


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise BadRecord(f'the field "{name}" is missing, though the first record has it')
    return record[name]


def _string(record: dict[str, Any], name: str) -> str:
    value = _field(record, name)
    if not isinstance(value, str):
        raise BadRecord(f'the field "{name}" must be a string, not {_shown(value)}')
    return value


def _label(record: dict[str, Any], name: str) -> str:
    value = _field(record, name)
    usable = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    if not usable or not label_name(value):
        raise BadRecord(f'the field "{name}" must be one number or word, not {_shown(value)}')
    return label_name(value)


def _messages(record: dict[str, Any], name: str) -> list[Message]:
    messages = _field(record, name)
    if not isinstance(messages, list):
        raise BadRecord(f'the field "{name}" must be a list of messages, not {_shown(messages)}')
    for number, message in enumerate(messages, 1):
        whole = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not whole or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise BadRecord(f'message {number} needs a "role" and a "content", as strings: {_shown(message)}')
    return [message | {"role": message["role"].strip().lower()} for message in messages]


def _shown(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."

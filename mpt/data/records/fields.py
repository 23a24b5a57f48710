"""The fields of a record: finding them by name, and checking what they hold."""

import ast
import contextlib
import functools
import json
import math
import warnings
from pathlib import Path
from typing import Any

from mpt.config.sources import FieldNames
from mpt.data.records.kinds import BadRecord, Message
from mpt.data.records.labels import label_name

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_label_name = functools.lru_cache(4096, typed=True)(label_name)  # it is asked for every record


def folded(name: str) -> str:
    """The form in which names are compared, so that `Text` and `text ` both are `text`."""
    return name.strip().casefold()


def field_names(names: FieldNames) -> set[str]:
    """Every name, folded, that a record's field may have to be read."""
    return {folded(given or standard) for standard, given in names} | {"labels"}


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_string(value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"must be a string, not {shown(value)}")
    return value


def as_label(value: Any) -> str:
    usable = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    if not usable or not (name := _label_name(value)):
        raise BadRecord(f"must be one number or word, not {shown(value)}")
    return name


def as_image(value: Any) -> Path | bytes:
    """A file's path or its content. `datasets` stores an image as an object with either."""
    image = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    if isinstance(image, str) and "://" in image:
        raise BadRecord(f"is the address {shown(image)}, and mpt downloads no images. Give a file's path")
    if isinstance(image, str) and image.strip() and "\0" not in image:
        return Path(image.strip())
    if not image or not isinstance(image, Path | bytes):
        raise BadRecord(f"must be the path or the bytes of an image file, not {shown(value)}")
    return image


def as_messages(value: Any) -> list[Message]:
    """A list of turns, with ShareGPT's `from` and `value` as `role` and `content`."""
    turns = from_cell(value)
    if not isinstance(turns, list):
        raise BadRecord(f"must be a list of messages, which a table holds as JSON, not {shown(value)}")
    return [_message(from_cell(turn)) for turn in turns]


def as_text_or_messages(value: Any) -> str | list[Message]:
    """A string is text, unless it is a table's cell that spells out a list of turns."""
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value])
    turns = from_cell(as_string(value))
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
        return as_messages(turns)
    return str(value)


def from_cell(value: Any) -> Any:
    """The list or object that a string spells out, as JSON or as pandas writes it. Else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip())
    return value


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= set(value) or {"from", "value"} <= set(value))


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict) or "role" in turn or not isinstance(turn.get("from"), str):
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return {
        "role": SHAREGPT_ROLES.get(folded(turn["from"]), turn["from"]),
        "content": turn.get("value"),
    } | rest

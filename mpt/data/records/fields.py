"""The fields of a record: finding them by name, and checking what they hold."""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from pathlib import Path
from typing import Any

from mpt.config.sources import FieldNames
from mpt.data.records.kinds import BadRecord, Message
from mpt.data.records.labels import as_index, label_name
from mpt.data.records.limits import (
    LONG_LABEL,
    MAX_DEPTH,
    MAX_LABEL_CHARACTERS,
    MAX_LITERAL_CHARACTERS,
    MAX_RECORD_VALUES,
    TOO_DEEP,
    TOO_MANY,
    check_nesting,
)

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
QUOTED = re.compile(r"""(["'])(?:(?!\1)[^\\][^"'\\]*+|\\.)*+\1?""", re.DOTALL)
_label_name = functools.lru_cache(4096, typed=True)(label_name)  # it is asked for every record


def folded(name: str) -> str:
    """The form in which names are compared, so that `Text` and `text ` both are `text`."""
    return name.strip().casefold()


def field_names(names: FieldNames) -> set[str]:
    """Every name, folded, that a record's field may have to be read."""
    return {folded(given or standard) for standard, given in names} | {"labels"}


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value[:60] if isinstance(value, str | list | bytes) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def as_string(value: Any) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"must be a string, not {shown(value)}")
    return value


def as_label(value: Any) -> str:
    if isinstance(value, str) and len(value) > MAX_LABEL_CHARACTERS:
        raise BadRecord(LONG_LABEL)
    usable = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    if not usable or not (name := _label_name(value)):
        raise BadRecord(f"must be one number or word, not {shown(value)}")
    return name


def as_labels(value: Any) -> str | list[str]:
    """Return one label, or a list of any number of them."""
    if not isinstance(value, list):
        return as_label(value)
    names = list(map(as_label, value))
    are_flags = all(as_index(name) in ("0", "1") for name in set(names))
    return list(map(as_index, names)) if are_flags else names


def as_words(value: Any) -> list[str]:
    words = from_cell(value)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise BadRecord(f"must be a list of strings, which a table holds as JSON, not {shown(value)}")
    return words


def as_integers(value: Any) -> list[int]:
    numbers = from_cell(value)
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise BadRecord(f"must be a list of whole numbers, not {shown(value)}")
    return numbers


def as_tags(value: Any) -> list[str]:
    if not isinstance(tags := from_cell(value), list):
        raise BadRecord(f"must be a list with a tag for each word, not {shown(value)}")
    return list(map(as_label, tags))


def as_text(value: Any) -> str:
    """Return a string, or the words of a list of messages with a line for each."""
    if isinstance(turns := as_text_or_messages(value), str):
        return turns
    return "\n".join(as_string(turn.get("content") if isinstance(turn, dict) else turn) for turn in turns)


def as_texts(value: Any) -> list[str]:
    """Return the texts of a field that holds one, or a list of them."""
    texts = from_cell(value)
    if isinstance(texts, list) and all(isinstance(text, str | list) for text in texts):
        return list(map(as_text, texts))
    return [as_text(value)]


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
    return [message for turn in turns for message in _messages(from_cell(turn))]


def as_history(value: Any) -> list[Message]:
    """Return the turns of earlier rounds, which LlamaFactory and ms-swift write as [question, answer]."""
    rounds = from_cell(value)
    if isinstance(rounds, list) and all(map(_is_turn, rounds)):
        return as_messages(rounds)
    if not isinstance(rounds, list) or not all(isinstance(r, list | tuple) and len(r) == 2 for r in rounds):
        raise BadRecord(f"must be a list of [question, answer] pairs, not {shown(value)}")
    return [
        {"role": role, "content": as_string(text)}
        for pair in rounds
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def split_labels(value: Any, separator: str | None) -> Any:
    """Return the labels that a cell holds between separators or as a list, or else the cell."""
    if isinstance(value, str) and isinstance(spelled := from_cell(value), list):
        return spelled
    if separator is None or isinstance(value, list):
        return value
    if isinstance(value, str) and value.count(separator) > MAX_RECORD_VALUES:
        raise BadRecord(TOO_MANY)
    return [part.strip() for part in str("" if value is None else value).split(separator) if part.strip()]


def as_text_or_messages(value: Any) -> str | list[Message]:
    """A string is text, unless it is a table's cell that spells out a list of turns."""
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value])
    turns = from_cell(as_string(value))
    turns = [turns] if isinstance(turns, dict) else turns
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
        return as_messages(turns)
    return str(value)


def from_cell(value: Any) -> Any:
    """The list or object that a string spells out, as JSON or as pandas writes it. Else the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if (
        len(value) > MAX_RECORD_VALUES
        and value.rstrip().endswith(("]", "}"))
        and QUOTED.sub("", value).count(",") > MAX_RECORD_VALUES
    ):
        raise BadRecord(TOO_MANY)  # before any of them is built
    try:
        parsed = json.loads(value)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError:
        parsed = _from_python(value.strip(), value)
    if len(value) > MAX_DEPTH:
        check_nesting(parsed)
    return parsed


def _from_python(text: str, otherwise: str) -> Any:
    if not text.endswith(("]", "}")):
        return otherwise
    if len(text) > MAX_LITERAL_CHARACTERS:
        bare = QUOTED.sub('"', text)
        if re.search(r'(?i)[ft]r?"', bare):  # Python would parse the inside of an f-string, too
            return otherwise
        if len(bare) > MAX_LITERAL_CHARACTERS:
            raise BadRecord(
                f"is too large: a list in Python's spelling may have {MAX_LITERAL_CHARACTERS:,} characters "
                "outside its quotes. Write it as JSON"
            )
    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return otherwise


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= set(value) or {"from", "value"} <= set(value))


def _messages(turn: Any) -> list[Any]:
    """Return the messages of one entry. ms-swift writes a whole round as {human, assistant}."""
    if isinstance(turn, dict) and "human" in turn and not {"role", "from"} & set(turn):
        said = (("user", turn["human"]), ("assistant", turn.get("assistant")))
        return [{"role": role, "content": text} for role, text in said if text is not None]
    return [_message(turn)]


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict) or "role" in turn or not isinstance(turn.get("from"), str):
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return {
        "role": SHAREGPT_ROLES.get(folded(turn["from"]), turn["from"]),
        "content": turn.get("value"),
    } | rest

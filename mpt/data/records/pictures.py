"""The pictures of a conversation, wherever its record keeps them."""

import base64
import binascii
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpt.data.records.fields import as_image, from_cell, shown
from mpt.data.records.kinds import PICTURE, BadRecord
from mpt.runs.units import plural

PLACEHOLDER = "<image>"  # as LLaVA, LlamaFactory and ms-swift write it
_PART_TYPES = ("image", "image_url", "input_image")
_PART_FIELDS = ("image", "image_url", "path", "url")

Picture = Path | bytes


def as_pictures(value: Any) -> list[Picture]:
    """Return the pictures of a field that holds one, or a list of them."""
    given = from_cell(value)
    return [_as_picture(each) for each in (given if isinstance(given, list) else [given])]


def with_pictures(messages: list[Any], listed: Sequence[Picture] = (), folder: Path = Path()) -> list[Any]:
    """Return the turns with each picture in a part of its own, as {type: image, image: path or bytes}.

    `listed` fills the image parts that name no picture, or else the placeholders in the text. Without
    either, they open the first user's turn. Paths are taken as relative to `folder`.
    """
    if not has_pictures(messages):
        if not listed:
            return messages
        messages = _with_places(messages, len(listed))
    parts = [part for message in messages for part in _parts(message) if _is_picture(part)]
    if (places := sum(_named_in(part) is None for part in parts)) != len(listed):
        raise BadRecord(
            f"the messages have {plural(places, 'place')} for a picture, but the record lists "
            f'{plural(len(listed), "image")}. Give one in "images" for each image part or {PLACEHOLDER}'
        )
    waiting = iter(listed)

    def filled(part: Any) -> Any:
        if not _is_picture(part):
            return part
        try:
            picture = next(waiting) if (named := _named_in(part)) is None else _as_picture(named)
        except BadRecord as fault:
            raise BadRecord(f"an image part {fault}") from None
        return {"type": "image", "image": folder / picture if isinstance(picture, Path) else picture}

    return [m | {"content": list(map(filled, _parts(m)))} if has_pictures([m]) else m for m in messages]


def has_pictures(messages: Any) -> bool:
    """Return whether any turn has an image part."""
    return isinstance(messages, list) and any(_is_picture(part) for m in messages for part in _parts(m))


def take_pictures(messages: list[Any]) -> tuple[list[Any], list[Picture]]:
    """Return the turns that `with_pictures` gave with PICTURE for each image part, and the pictures."""
    turns, pictures = [], []
    for number, message in enumerate(messages, 1):
        if has_pictures([message]):
            if _role(message) == "assistant":
                raise BadRecord(
                    f"message {number} is an answer with a picture, but the model writes only text"
                )
            pictures += [part["image"] for part in _parts(message) if _is_picture(part)]
            parts = [_text(PICTURE) if _is_picture(part) else part for part in _parts(message)]
            message = message | {"content": parts}
        turns.append(message)
    return turns, pictures


def _with_places(messages: list[Any], count: int) -> list[Any]:
    """Return the turns with an empty image part for each placeholder, or else with `count` of them first."""
    split = [m if _role(m) in (None, "assistant") else _split_at_placeholders(m) for m in messages]
    if has_pictures(split):
        return split
    first = next((at for at, message in enumerate(messages) if _role(message) == "user"), None)
    if first is None:
        raise BadRecord("the record has images, but no user's turn to show them in")
    opened = messages[first] | {"content": [{"type": "image"}] * count + _parts(messages[first])}
    return [*messages[:first], opened, *messages[first + 1 :]]


def _split_at_placeholders(message: dict[str, Any]) -> dict[str, Any]:
    parts: list[Any] = []
    for part in _parts(message):
        text = part.get("text") if isinstance(part, dict) else None
        if not isinstance(text, str):
            parts.append(part)
            continue
        for at, piece in enumerate(text.split(PLACEHOLDER)):
            parts += [{"type": "image"}] * bool(at) + [_text(piece)] * bool(piece)
    return message | {"content": parts} if any(map(_is_picture, parts)) else message


def _as_picture(value: Any) -> Picture:
    if not isinstance(value, str) or not value.startswith("data:"):
        return as_image(value.removeprefix("file://") if isinstance(value, str) else value)
    try:
        return as_image(base64.b64decode(value.partition(";base64,")[2]))
    except (binascii.Error, ValueError, BadRecord):
        raise BadRecord(f"is a data URL that holds no valid base64: {shown(value)}") from None


def _named_in(part: dict[str, Any]) -> Any:
    named = next((part[key] for key in _PART_FIELDS if part.get(key) is not None), None)
    return named.get("url", named) if isinstance(named, dict) else named


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else [_text(content)] if isinstance(content, str) else []


def _role(message: Any) -> str | None:
    return str(message.get("role")).strip().lower() if isinstance(message, dict) else None


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PART_TYPES


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}

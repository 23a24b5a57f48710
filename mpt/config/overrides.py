"""`KEY=VALUE` overrides from the command line."""

import copy
import re
from pathlib import Path
from typing import Any

from mpt.config.layers import lay_over
from mpt.config.paths import anchored
from mpt.config.reader import MAX_DEPTH, Key, Layer, read_value, value_under
from mpt.errors import InputError


def apply_override(under: Layer, override: str, folder: Path) -> Layer:
    """`under` with one override laid over it. A number in the key picks an entry of a list."""
    place = f'override "{override}"'
    name, equals, text = override.partition("=")
    key = tuple(int(part) if part.isdecimal() else part for part in name.strip().split("."))
    if not equals or "" in key or len(key) > MAX_DEPTH:
        raise InputError(f"{place}: expected KEY=VALUE, such as optimizer.lr=1e-3")
    if key[0] == "base":
        raise InputError(f"{place}: base can only be set in a file")
    if not text.strip():
        raise InputError(f"{place}: the value is missing; write null to unset a key")
    over = _read(text.strip(), key, place)
    over.places[key] = place
    over.values = anchored(_nested(under.values, key, over.values, place), folder)
    # A section keeps the place where a file wrote it, for the errors that are not this override's.
    sections = {key[:end]: place for end in range(1, len(key)) if key[:end] not in under.places}
    over.places |= sections
    return lay_over(under, over)


def read_override_value(name: str, text: str) -> Any:
    """What `text` stands for in the override `name=text`: a number, a list or the text itself."""
    return _read(text, tuple(name.split(".")), f'override "{name}={text}"').values


def _read(text: str, key: Key, place: str) -> Layer:
    """Only lists, mappings and quotes are YAML. The shell has already unquoted `*.bias` and `run #2`."""
    if key == ("name",) and text.startswith(("[", "{")):
        return Layer(text)
    if not re.fullmatch(r"""\[.*]|\{(?![{%]).*}|".*"|'.*'""", text, re.DOTALL):
        return Layer(value_under(key, text))
    if not re.search("[\"']", text):
        text = re.sub(r"([\[,:]\s*)(\*[^\s,\]}]*)", r"\1'\2'", text)
    return read_value(text, key, place)


def _nested(old: Any, key: Key, value: Any, place: str) -> Any:
    """`value` under `key`, inside a copy of any list on the way, since a list replaces the one below it."""
    if not key:
        return value
    head, rest = key[0], key[1:]
    if isinstance(head, str) or isinstance(old, dict):
        return {head: _nested(old.get(head) if isinstance(old, dict) else None, rest, value, place)}
    if not isinstance(old, list) or head >= len(old):
        raise InputError(f"{place}: there is no list entry {head} to change; give the whole list")
    entries = copy.deepcopy(old)
    entry = (
        {"device": old[head]} if rest and isinstance(old[head], str) else old[head]
    )  # a worker's short form
    changed = _nested(entry, rest, value, place)
    entries[head] = lay_over(Layer({"entry": entry}), Layer({"entry": changed})).values["entry"]
    return entries

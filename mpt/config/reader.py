"""Strict YAML: plain values only, with the place where each key was written.

PyYAML parses, but its YAML 1.1 types are not used: there `1e-4` is text, `010` is 8, `no` is false and
`12:30` is 750. No YAML library's loader fits either: what a scalar means here depends on its key
(`name: 1.10` is text), and the limits on aliases and depth must apply before the values are built.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mpt.errors import InputError
from mpt.redaction import HIDDEN, is_secret

MAX_BYTES = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 32

Key = tuple[Any, ...]

# A module named `1.10` or a commit named `0123e45` only looks like a number.
_TEXT_KEYS = {"name", "base", "workdir", "path", "revision", "init_from", "hf"}
_GLOB_KEYS = {"freeze", "fp32_modules", "gradient_checkpointing", "match", "targets"}
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_MERGE = object()  # the key `<<`, unless it is quoted
_STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass
class Layer:
    """The values of one file or override."""

    values: Any = None
    places: dict[Key, str] = field(default_factory=dict)  # such as `train.yaml:12`
    blank: set[Key] = field(default_factory=set)  # keys with nothing after the colon
    problems: list[str] = field(default_factory=list)


def read_file(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config may be 1 MiB at most; is this the right file?")
    layer = _Reader(_decode(content, path), str(path), numbered=True).read(())
    if layer.values is None:
        layer.values = {}
    if not isinstance(layer.values, dict):
        raise InputError(f"{path}:1: expected lines of `key: value`, such as `model: net.py:Net`")
    return layer


def read_value(text: str, key: Key, place: str) -> Layer:
    """The value of an override, which is to go under `key`."""
    return _Reader(text, place, numbered=False).read(key)


def value_under(key: Key, text: str) -> Any:
    """What unquoted text means as the value of `key`."""
    value = plain_value(text)
    if value is None or "args" in key:
        return value
    name = key[-2] if len(key) > 1 and isinstance(key[-1], int) else next(reversed(key), None)
    return text if name in _TEXT_KEYS or (name in _GLOB_KEYS and not isinstance(value, bool)) else value


def plain_value(text: str) -> Any:
    """What unquoted text means."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if len(text) > 100:
        return text
    if re.fullmatch(rf"[-+]?{_DIGITS}", text):
        return int(text)
    if re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", text):
        return int(text, 0)
    if re.fullmatch(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?", text):
        return float(text)
    if re.fullmatch(r"[-+]?\.inf|\.nan", text.lower()):
        return float(text.replace(".", ""))
    if power := re.fullmatch(r"([1-9][0-9]{0,2}) ?\*\* ?(-?[0-9]{1,2})", text):
        return int(power[1]) ** int(power[2])
    return text


def _decode(content: bytes, path: Path) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _shown(name: str, key: Key) -> str:
    """Return a tag or an alias for a message, unless it may be a password that starts with ! or *."""
    return HIDDEN if "args" in key or any(is_secret(str(each), name) for each in key) else name


class _Reader:
    """Builds values from the parser's events, so that every limit applies before the work that it bounds."""

    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._lines = re.split(r"\r\n|\r|\n", text)
        # Editors leave tabs at the ends of lines, where PyYAML refuses them.
        self._text = "\n".join(line.rstrip(" \t") if line.endswith("\t") else line for line in self._lines)
        self._source = source
        self._numbered = numbered
        self._events: Iterator[Any] = yaml.parse(self._text, yaml.SafeLoader)
        self._anchors: dict[str, Any] = {}
        self._count = 0
        self._layer = Layer()

    def read(self, key: Key) -> Layer:
        try:
            for event in self._events:
                if not isinstance(event, yaml.NodeEvent):
                    continue
                value = self._value(event, key)
                if value is not None and self._layer.values is not None:
                    raise self._refusal(event, "a second YAML document starts here; keep one")
                if value is not None:
                    self._layer.values = value
        except yaml.MarkedYAMLError as error:
            raise InputError("\n".join([*self._layer.problems, self._explain(error)])) from None
        except yaml.reader.ReaderError as error:
            place = self._place(self._text.count("\n", 0, error.position))
            raise InputError(f"{place}: remove the control character U+{error.character:04X}") from None
        return self._layer

    def _value(self, event: Any, key: Key) -> Any:
        self._spend(event, key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                name = _shown(str(event.anchor), key)
                raise self._refusal(
                    event, f'no anchor is named "{name}"; if this is text or a glob, quote it'
                )
            return self._copy(self._anchors[event.anchor], event, key)
        if event.tag not in (None, _STANDARD_TAG + "str"):
            tag = _shown(event.tag.replace(_STANDARD_TAG, "!!"), key)
            advice = "quote text that starts with !, and name your own code as file.py:name"
            raise self._refusal(event, f"the tag {tag} is not allowed; {advice}")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(key)
        else:
            value = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _scalar(self, event: Any, key: Key) -> Any:
        if event.style or event.tag:
            return event.value
        if key and not event.value:
            self._layer.blank.add(key)
        return value_under(key, event.value)

    def _list(self, key: Key) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._layer.places[*key, len(items)] = self._place_of(event)
            items.append(self._value(event, (*key, len(items))))
        return items

    def _mapping(self, key: Key) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent) or event.tag:
                raise self._refusal(event, "a key must be plain text")
            is_data = "args" in key[:-1] and not event.style
            name = plain_value(event.value) if is_data else event.value
            if event.value == "<<" and not event.style:
                name = _MERGE
            place = self._place_of(event)
            if name in own:
                first = self._layer.places[*key, name]
                self._layer.problems.append(f'{place}: duplicate key "{event.value}", first given at {first}')
            self._layer.places[*key, name] = place
            own[name] = self._value(next(self._events), (*key, name))
        merged = own.pop(_MERGE, [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise InputError(
                    f"{self._layer.places[*key, _MERGE]}: `<<` takes a mapping, or a list of them"
                )
            own = other | own
        return own

    def _copy(self, value: Any, event: Any, key: Key) -> Any:
        self._spend(event, key)
        if isinstance(value, dict):
            return {name: self._copy(item, event, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, event, (*key, index)) for index, item in enumerate(value)]
        return value

    def _spend(self, event: Any, key: Key) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._refusal(event, f"a config may hold {MAX_VALUES:,} values at most, aliases expanded")
        if len(key) > MAX_DEPTH:
            raise self._refusal(event, f"a config may nest {MAX_DEPTH} levels deep at most")

    def _explain(self, error: yaml.MarkedYAMLError) -> str:
        mark = error.problem_mark
        assert mark is not None
        line = self._lines[min(mark.line, len(self._lines) - 1)]
        if "\t" in line[mark.column : mark.column + 1]:
            advice = "YAML does not allow a tab here; use spaces"
        elif line.startswith("```"):
            advice = "remove the Markdown fences around the config"
        elif any("\xa0" in other for other in self._lines[max(0, mark.line - 1) : mark.line + 1]):
            advice = "this line or the one above has a no-break space (U+00A0); use plain spaces"
        elif "alias" in (error.context or ""):
            advice = 'a value that starts with * needs quotes, as in "*.bias"'
        elif "tag handle" in (error.problem or ""):  # PyYAML's message quotes the value
            advice = "a value that starts with ! needs quotes"
        elif error.problem == "mapping values are not allowed here":
            advice = "unexpected colon; check the indentation, and the space after each colon, here and above"
        else:
            advice = f"not valid YAML: {error.problem}"
            if error.context_mark is not None and error.context_mark.line != mark.line:
                advice += f", {error.context} from line {error.context_mark.line + 1}"
        return f"{self._place(mark.line)}: {advice}"

    def _place(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def _place_of(self, event: Any) -> str:
        return self._place(event.start_mark.line)

    def _refusal(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._place_of(event)}: {message}")

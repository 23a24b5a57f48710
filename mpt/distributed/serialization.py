"""Values as bytes for other workers, without pickle: reading a message never runs code that it names.

A message is the length of a JSON tree, the tree, and the raw bytes of its tensors and arrays.
"""

import dataclasses
import importlib
import json
import re
from collections import Counter, deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from mpt.errors import MptError

_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (torch.Size, list, tuple, set, frozenset, deque)
}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_OWN_MODULE = re.compile(r"mpt(\.[a-z]\w*)+")
_LENGTH_BYTES = 8


def serialize(value: object) -> bytearray:
    """Encode plain values, tensors, arrays, and mpt's own dataclasses, models, named tuples and enums."""
    data = bytearray()
    tree = json.dumps(_encode(value, data)).encode()
    data[:0] = len(tree).to_bytes(_LENGTH_BYTES, "little") + tree
    return data


def deserialize(message: bytes | bytearray | memoryview) -> Any:
    """Decode what `serialize` made. Tensors arrive on the CPU."""
    view = memoryview(message)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    try:
        return _decode(json.loads(bytes(view[_LENGTH_BYTES:end])), view[end:])
    except (ValueError, TypeError, LookupError, AttributeError, ImportError, RuntimeError) as error:
        raise MptError(f"Another worker sent a message that mpt does not accept: {error}") from None


def _encode(value: Any, data: bytearray) -> Any:
    """Return a JSON scalar, or a list that starts with the kind of value. Raw bytes are added to `data`."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if _OWN_MODULE.fullmatch(kind.__module__) and _is_record(kind):
        return ["record", kind.__module__, kind.__qualname__, _encode(_contents(value), data)]
    match value:
        case torch.Tensor():
            flat = value.detach().cpu().to_dense().reshape(-1)
            raw = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()
            return ["tensor", str(value.dtype), list(value.shape), _encode(raw.data, data)]
        case np.ndarray() | np.generic() if value.dtype.kind in "biufcSU":
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, value.dtype.str, list(value.shape), _encode(value.tobytes(), data)]
        case bytes() | memoryview():
            data += value
            return ["bytes", len(data) - len(value), len(data)]
        case Mapping():
            pairs = [[_encode(key, data), _encode(item, data)] for key, item in value.items()]
            return ["counter" if kind is Counter else "dict", pairs]
        case torch.dtype() | torch.device():
            return [kind.__name__, str(value)]
        case PurePath():
            return ["path", str(value)]
        case range():
            return ["range", value.start, value.stop, value.step]
        case str() | int() | float():
            return value
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, [_encode(item, data) for item in value]]
    raise TypeError(
        f"A {kind.__module__}.{kind.__qualname__} cannot be sent to another worker. "
        "Use numbers, text, lists, dicts, tensors or arrays."
    )


def _decode(tree: Any, data: memoryview) -> Any:
    match tree:
        case None | bool() | int() | float() | str():
            return tree
        case ["record", module, name, contents]:
            return _rebuild(_own_class(module, name), _decode(contents, data))
        case ["tensor", dtype, shape, ["bytes", start, stop]]:
            if not (raw := bytearray(data[start:stop])):
                return torch.empty(0, dtype=_DTYPES[dtype]).reshape(shape)
            return torch.frombuffer(raw, dtype=_DTYPES[dtype]).reshape(shape).clone()
        case ["array" | "scalar" as tag, str(dtype), shape, ["bytes", start, stop]]:
            array = np.frombuffer(data[start:stop], dtype).reshape(shape).copy()  # refuses Python objects
            return array if tag == "array" else array[()]
        case ["bytes", start, stop]:
            return bytes(data[start:stop])
        case ["dict" | "counter" as tag, pairs]:
            mapping = {_decode(key, data): _decode(item, data) for key, item in pairs}
            return mapping if tag == "dict" else Counter(mapping)
        case ["dtype", name]:
            return _DTYPES[name]
        case ["device", name]:
            return torch.device(name)
        case ["path", name]:
            return Path(name)
        case ["range", start, stop, step]:
            return range(start, stop, step)
        case [name, items]:
            return _COLLECTIONS[name]([_decode(item, data) for item in items])
    raise ValueError("it holds an unknown kind of value")


def _is_record(kind: type) -> bool:
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel | Enum)


def _own_class(module: str, name: str) -> type:
    if _OWN_MODULE.fullmatch(module):
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = vars(found)[part]
        if isinstance(found, type) and found.__module__ == module and _is_record(found):
            return found
    raise ValueError(f"{module}.{name} is not one of mpt's records")


def _contents(record: Any) -> Any:
    if isinstance(record, Enum):
        return record.value
    if isinstance(record, BaseModel):
        return record.model_fields_set, dict(record)
    if isinstance(record, tuple):
        return list(record)
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _rebuild(kind: Any, contents: Any) -> Any:
    """Make a record from its fields alone, without running its `__init__` or its validators."""
    if issubclass(kind, Enum):
        return kind(contents)
    if issubclass(kind, BaseModel):
        given, values = contents
        return kind.model_construct(given, **values)
    if issubclass(kind, tuple):
        return kind._make(contents)
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, contents[field.name])
    return record

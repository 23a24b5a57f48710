"""Amounts of memory: `8GiB`, `8GB` or `512MiB`."""

from typing import Annotated, Any

from pydantic import ByteSize, PlainSerializer, PlainValidator, TypeAdapter, ValidationError

_UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6}


def parse_size(value: Any) -> int:
    """Bytes. Anything under a megabyte is taken for a number that lacks its unit."""
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size < _UNITS["MB"]:
        raise ValueError(f"expected a size such as 8GiB, 8GB or 512MiB, got {value!r}")
    return size


def size_text(size: int) -> str:
    """The shortest spelling that reads back as the same number of bytes."""
    units = {name: unit for name, unit in _UNITS.items() if unit <= size}
    spellings = [f"{size / unit:f}".rstrip("0").rstrip(".") + name for name, unit in units.items()]
    return min((text for text in (*spellings, f"{size}B") if parse_size(text) == size), key=len)


Size = Annotated[
    int, PlainValidator(parse_size, json_schema_input_type=str | int), PlainSerializer(size_text)
]

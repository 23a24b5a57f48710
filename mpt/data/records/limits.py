"""The limits of size and nesting that every reader holds its input to. docs/data.md lists them."""

from pathlib import Path
from typing import Any

import psutil

from mpt.data.records.kinds import BadRecord
from mpt.errors import InputError

MAX_RECORD_CHARACTERS = 1 << 24
MAX_RECORD_BYTES = 1 << 26  # of a row of Parquet or Arrow, which may hold images
MAX_RECORD_VALUES = 2_000_000
MAX_DEPTH = 64
MAX_COLUMNS = 100_000
MAX_LITERAL_CHARACTERS = 300_000  # outside quotes. Python's parser takes about 300 bytes for each
MAX_LABEL_CHARACTERS = 1000
MAX_TURNS = 2_000  # the chat template writes a conversation once more for each of its answers
MAX_PICTURED_CHARACTERS = 1 << 22  # of a conversation for a model's processor, which tokenizes all of it
MAX_PIXELS = 110_000_000
MAX_ASPECT = 200  # a processor that scales the shorter side scales the longer one with it
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 1 << 28  # a file may unpack to this much, however small it is

TOO_DEEP = f"is nested too deeply: a record may have {MAX_DEPTH} levels of lists and objects"
TOO_MANY = f"is too large: a record may have {MAX_RECORD_VALUES:,} values"
LONG_LABEL = f"is too long: a label may have {MAX_LABEL_CHARACTERS:,} characters"


def check_nesting(value: Any) -> None:
    """Raise `BadRecord` if a parsed value has too many levels or values. The message lacks its subject."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return
        if (count := count + sum(map(len, nested))) > MAX_RECORD_VALUES:
            raise BadRecord(TOO_MANY)
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    raise BadRecord(TOO_DEEP)


def check_expansion(file: Path, stored: int, unpacked: int) -> None:
    """Refuse a compressed file of `stored` bytes that unpacks to far more than real data does."""
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise InputError(
            f"{file}: it is too large: {stored:,} bytes of it unpack to at least {unpacked:,}, and the limit "
            f"is {MAX_EXPANSION} times as many. If the data is meant, save it without compression."
        )


def check_arrays(file: Path, size: int) -> None:
    """Refuse arrays of `size` bytes that cannot be held in memory, before they are read."""
    check_expansion(file, file.stat().st_size, size)
    if size > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"{file}: it is too large: its arrays take {size:,} bytes, and this host has {memory:,}. "
            "Return a Dataset that maps the file from a target."
        )

"""Arrow files, and what every format read through pyarrow shares."""

import contextlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.records import limits
from mpt.data.records.kinds import BadRecord
from mpt.data.records.labels import NUMBER
from mpt.errors import InputError
from mpt.extras import require

BATCH_ROWS = 256  # turned into Python values at a time
SCANNED_BYTES = 1 << 25  # of a compressed Arrow file, for the sizes of its buffers
FRAME = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")  # how Zstandard and LZ4 data start


class ColumnarReader(Reader):
    """A format whose files pyarrow reads in batches of rows."""

    @abstractmethod
    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        """Each batch of rows, with the share of the file that has been read after it."""

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        pyarrow = require("pyarrow", "hf", f"reading {self.title}")
        number, told, unpacked, folder = 0, 0, 0, file.parent
        try:
            size = file.stat().st_size
            for batch, share in self.batches(file):
                limits.check_expansion(file, size, unpacked := unpacked + _bytes_of(batch))
                for fields in self.rows(batch):
                    number += 1
                    yield Record(fields, f"{file}, row {number}", folder)
                on_read(int(share * size) - told)
                told = int(share * size)
        except BadRecord as fault:
            raise InputError(f"{file}, row {number + 1}: this record {fault}.") from None
        except (MemoryError, pyarrow.ArrowCapacityError) as error:
            raise InputError(f"{file}: its rows are too large to read ({error}). Split them.") from None
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{file}: truncated, or not {self.title} ({error}). Copy it again.") from None

    def rows(self, batch: Any) -> Iterator[dict[str, Any]]:
        """Python values, with the numbers of a `ClassLabel` column replaced by their names."""
        classes = _class_names(batch.schema.metadata or {}, self.reading.labels == "loose")
        self.class_names |= classes
        nested = [column.name for column in batch.schema if column.type.num_fields]
        if _depth([column.type for column in batch.schema]) > limits.MAX_DEPTH:
            raise BadRecord(limits.TOO_DEEP)
        for start in range(0, batch.num_rows, BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            for row in (
                part.to_pylist() if _bytes_of(part) < limits.MAX_RECORD_VALUES else _checked_rows(part)
            ):
                for name in nested:
                    row[name] = _without_nulls(row[name])
                for name, names in classes.items():
                    if name in row:
                        row[name] = _named(row[name], names)
                yield row


class ArrowReader(ColumnarReader):
    name = "arrow"
    title = "Arrow"
    pattern = re.compile(r"\.(arrow|feather)$")

    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        import pyarrow

        # Read, not mapped: mapped pages would count as this process's memory.
        with pyarrow.OSFile(str(file)) as stream:
            head = stream.read(SCANNED_BYTES if stream.size() <= SCANNED_BYTES else 6)
            indexed = head.startswith(b"ARROW1")
            # pyarrow unpacks a batch before it tells its size, which stands in front of each buffer.
            starts = (frame.start() for frame in FRAME.finditer(head) if frame.start() % 8 == 0)
            sizes = (int.from_bytes(head[start - 8 : start], "little") for start in starts)
            limits.check_expansion(file, stream.size(), sum(size for size in sizes if size < 1 << 40))
            del head
            stream.seek(0)
            if indexed:
                table = pyarrow.ipc.open_file(stream)
                for index in range(table.num_record_batches):
                    yield table.get_batch(index), (index + 1) / table.num_record_batches
            else:
                for batch in pyarrow.ipc.open_stream(stream):
                    yield batch, stream.tell() / stream.size()


def _bytes_of(batch: Any) -> int:
    """Return the size of a batch's values, with a dictionary's counted each time that they are used."""
    import pyarrow

    size = batch.nbytes
    for column in batch.columns:
        if isinstance(column, pyarrow.DictionaryArray) and len(column.dictionary):
            size += len(column) * column.dictionary.nbytes // len(column.dictionary)
    return int(size)


def _depth(types: list[Any]) -> int:
    depth = 0
    while types:
        types, depth = [each.field(at).type for each in types for at in range(each.num_fields)], depth + 1
    return depth


def _checked_rows(batch: Any) -> Iterator[dict[str, Any]]:
    for index in range(batch.num_rows):
        if (row := batch.slice(index, 1)).nbytes > limits.MAX_RECORD_BYTES:
            raise BadRecord(f"is too large: a row may have {limits.MAX_RECORD_BYTES:,} bytes")
        (fields,) = row.to_pylist()
        limits.check_nesting(fields)
        if sum(len(text) for text in fields.values() if isinstance(text, str)) > limits.MAX_RECORD_CHARACTERS:
            raise BadRecord(f"is too large: a record may have {limits.MAX_RECORD_CHARACTERS:,} characters")
        yield fields


def _class_names(metadata: dict[bytes, bytes], loose: bool) -> dict[str, list[str]]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        columns = json.loads(metadata[b"huggingface"])["info"]["features"]
        # A column of lists describes its entries under `feature`.
        features = {
            name: each.get("feature", each) for name, each in columns.items() if isinstance(each, dict)
        }
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
            and feature["names"] != [str(index) for index in range(len(feature["names"]))]
            and not (loose and all(map(NUMBER.fullmatch, feature["names"])))
        }
    return {}


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    if not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else None  # -1 stands for no label


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, and fills the absent ones with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

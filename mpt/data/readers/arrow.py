"""Arrow files, and what every format read through pyarrow shares."""

import contextlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.records.labels import NUMBER
from mpt.errors import InputError
from mpt.extras import require

BATCH_ROWS = 256  # turned into Python values at a time


class ColumnarReader(Reader):
    """A format whose files pyarrow reads in batches of rows."""

    @abstractmethod
    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        """Each batch of rows, with the share of the file that has been read after it."""

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        pyarrow = require("pyarrow", "hf", f"reading {self.title}")
        number, told, folder = 0, 0, file.parent
        try:
            size = file.stat().st_size
            for batch, share in self.batches(file):
                for fields in self.rows(batch):
                    number += 1
                    yield Record(fields, f"{file}, row {number}", folder)
                on_read(int(share * size) - told)
                told = int(share * size)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{file}: truncated, or not {self.title} ({error}). Copy it again.") from None

    def rows(self, batch: Any) -> Iterator[dict[str, Any]]:
        """Python values, with the numbers of a `ClassLabel` column replaced by their names."""
        classes = _class_names(batch.schema.metadata or {})
        self.class_names |= classes
        nested = [column.name for column in batch.schema if column.type.num_fields]
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                for name in nested:
                    row[name] = _without_nulls(row[name])
                for name, names in classes.items():
                    if isinstance(index := row.get(name), int):  # -1 stands for no label
                        row[name] = names[index] if 0 <= index < len(names) else None
                yield row


class ArrowReader(ColumnarReader):
    name = "arrow"
    title = "Arrow"
    pattern = re.compile(r"\.(arrow|feather)$")

    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        import pyarrow

        # Read, not mapped: mapped pages would count as this process's memory.
        with pyarrow.OSFile(str(file)) as stream:
            indexed = stream.read(6) == b"ARROW1"
            stream.seek(0)
            if indexed:
                table = pyarrow.ipc.open_file(stream)
                for index in range(table.num_record_batches):
                    yield table.get_batch(index), (index + 1) / table.num_record_batches
            else:
                for batch in pyarrow.ipc.open_stream(stream):
                    yield batch, stream.tell() / stream.size()


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
            and not all(map(NUMBER.fullmatch, feature["names"]))
        }
    return {}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, and fills the absent ones with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

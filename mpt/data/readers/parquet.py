"""Parquet files."""

import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpt import cache
from mpt.data.readers.arrow import BATCH_ROWS, ColumnarReader
from mpt.data.readers.base import OnRead, Record
from mpt.data.readers.files import glob_root
from mpt.data.records import limits
from mpt.errors import InputError

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Without a buffer size, a whole row group is read at once, and that is often the whole file.
STREAMED = {"buffer_size": 1 << 20, "pre_buffer": False}
SCANNED_ROWS = 4096  # whose places in a dictionary are read at a time


class ParquetReader(ColumnarReader):
    name = "parquet"
    title = "Parquet"
    pattern = re.compile(r"\.(parquet|pq)$")

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        """Partitioned data keeps some columns in its folders' names, as in `label=good/part-0.parquet`."""
        folders = file.parts[len(glob_root(Path(self.source.path)).parts) : -1]
        pairs = (urllib.parse.unquote(name).split("=", 1) for name in folders if "=" in name)
        columns = {name: None if value == NULL_PARTITION else value for name, value in pairs}
        for record in super().read(file, on_read):
            yield record._replace(fields=columns | record.fields) if columns else record

    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(file, **STREAMED) as table:
            done = 0
            for batch in table.iter_batches(_rows_at_once(file, table.metadata), use_threads=False):
                done += batch.num_rows
                yield batch, done / table.metadata.num_rows


def _rows_at_once(file: Path, metadata: Any) -> int:
    """Return how many rows are safe to unpack together, and refuse a file that is past the limits."""
    import pyarrow.parquet

    if not (rows := cache.recall("parquet-rows", stamp := cache.stamps([file]))):
        paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
        with pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=paths, **STREAMED) as table:
            rows = max(1, min(BATCH_ROWS, limits.MAX_RECORD_BYTES // _widest_row(file, table)))
        cache.remember("parquet-rows", stamp, rows)
    return int(rows)


def _widest_row(file: Path, table: Any) -> int:
    """Return how many bytes a row may unpack to. `table` reads its texts as places in their dictionaries."""
    metadata, stored, unpacked, widest = table.metadata, file.stat().st_size, 0, 1
    for number, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
        rows, width = max(group.num_rows, 1), 0
        for column, chunk in enumerate(map(group.column, range(group.num_columns))):
            size, values = chunk.total_uncompressed_size, chunk.num_values
            if values > limits.MAX_RECORD_VALUES * rows:
                raise InputError(f"{file}: a row of the column {chunk.path_in_schema} {limits.TOO_MANY}.")
            limits.check_expansion(file, stored, unpacked + size)
            longest = metadata.schema.column(column).length or 0  # where all values have one length
            used = longest * values
            # The footer counts a dictionary's entry once, though every value may be that entry.
            repeats = chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
            if repeats and size * values > limits.MAX_EXPANSION * chunk.total_compressed_size:
                step = max(1, min(SCANNED_ROWS, limits.MAX_RECORD_BYTES * rows // max(size, 8 * values)))
                batches = table.iter_batches(step, [number], [chunk.path_in_schema], use_threads=False)
                for lengths in _lengths_in_dictionary(batches):
                    used, longest = used + int(lengths.sum()), int(lengths.max(initial=longest))
            unpacked += max(size, used, values)
            width += max(size, max(8, longest) * values) // rows
        widest = max(widest, width)
    limits.check_expansion(file, stored, unpacked)
    return widest


def _lengths_in_dictionary(batches: Iterator[Any]) -> Iterator[np.ndarray]:
    """Yield the length of each value that one column takes from its dictionary, without unpacking any."""
    import pyarrow.compute

    entries = 0
    for batch in batches:
        values = batch.column(0)
        while values.type.num_fields:
            values = values.field(0) if isinstance(values, pyarrow.StructArray) else values.values
        # The dictionary grows where the file goes on with plain values, which the footer counts.
        if not isinstance(values, pyarrow.DictionaryArray) or 0 < entries < len(values.dictionary):
            return
        entries = len(values.dictionary)
        yield pyarrow.compute.binary_length(values.dictionary).take(values.indices).drop_null().to_numpy()

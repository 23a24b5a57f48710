"""Parquet files."""

import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.arrow import BATCH_ROWS, ColumnarReader
from mpt.data.readers.base import OnRead, Record
from mpt.data.readers.files import glob_root
from mpt.data.records import limits
from mpt.errors import InputError

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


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

        # Without a buffer size, a whole row group is read at once, and that is often the whole file.
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            done = 0
            for batch in table.iter_batches(_rows_at_once(file, table.metadata), use_threads=False):
                done += batch.num_rows
                yield batch, done / table.metadata.num_rows


def _rows_at_once(file: Path, metadata: Any) -> int:
    """Return how many rows are safe to unpack together, and refuse a file whose footer is past the limits."""
    unpacked, widest = 0, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows, width = max(group.num_rows, 1), 0
        for chunk in map(group.column, range(group.num_columns)):
            size, values = chunk.total_uncompressed_size, chunk.num_values
            if values > limits.MAX_RECORD_VALUES * rows:
                raise InputError(f"{file}: a row of the column {chunk.path_in_schema} {limits.TOO_MANY}.")
            unpacked += max(size, values)
            # The footer counts a dictionary's entry once, though every value may be that entry.
            repeats = chunk.has_dictionary_page and size > 100 * chunk.total_compressed_size
            width += size * values // rows if repeats else max(size, 8 * values) // rows
        widest = max(widest, width)
    limits.check_expansion(file, file.stat().st_size, max(unpacked, widest))
    return max(1, min(BATCH_ROWS, limits.MAX_RECORD_BYTES // widest))

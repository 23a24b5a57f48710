"""Parquet files."""

import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.arrow import BATCH_ROWS, ColumnarReader
from mpt.data.readers.base import OnRead, Record
from mpt.data.readers.files import glob_root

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
            for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
                done += batch.num_rows
                yield batch, done / table.metadata.num_rows

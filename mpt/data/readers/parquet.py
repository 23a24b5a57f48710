"""Parquet files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.arrow import BATCH_ROWS, ColumnarReader


class ParquetReader(ColumnarReader):
    name = "parquet"
    title = "Parquet"
    pattern = re.compile(r"\.(parquet|pq)$")

    def batches(self, file: Path) -> Iterator[tuple[Any, float]]:
        import pyarrow.parquet

        # Without a buffer size, a whole row group is read at once, and that is often the whole file.
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            done = 0
            for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
                done += batch.num_rows
                yield batch, done / table.metadata.num_rows

"""Writes the rows of `mpt predict` as JSON Lines, CSV or Parquet, in bounded memory."""

import csv
import io
import itertools
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from mpt.checkpoint.durable import atomic_file
from mpt.errors import InputError
from mpt.extras import require
from mpt.printing import escape_controls

Row = dict[str, Any]

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet runs a cell that starts so
ROW_GROUP = 4096


def check_destination(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work is done, a file that cannot or must not be written."""
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"--out must end in .jsonl, .csv or .parquet, unlike {out}.")
    if out.is_dir():
        raise InputError(f"--out must name a file, but {out} is a folder.")
    if out.exists() and any(out.samefile(file) for file in inputs):
        raise InputError(f"--out {out} would replace the input. Name another file.")
    if out.suffix.lower() == ".parquet":
        require("pyarrow", "hf", "writing Parquet")


def write_rows(rows: Iterable[Row], out: Path) -> None:
    """Write the format that the suffix of `out` names. The file is whole, or as it was."""
    with atomic_file(out) as file:
        _WRITERS[out.suffix.lower()](rows, file)


def print_rows(rows: Iterable[Row], stream: TextIO) -> None:
    """Write JSON Lines as the rows come, in UTF-8 whatever the locale."""
    for row in rows:
        _write_json([row], stream.buffer)
        stream.flush()


def _plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return os.fspath(value) if isinstance(value, Path) else str(value)


def _write_json(rows: Iterable[Row], file: IO[bytes]) -> None:
    for row in rows:
        # JSON leaves U+007F to U+009F as they are, and a terminal obeys them.
        line = escape_controls(json.dumps(_plain(row), ensure_ascii=False))
        file.write(line.encode(errors="backslashreplace") + b"\n")


def _write_csv(rows: Iterable[Row], file: IO[bytes]) -> None:
    with _Spool(rows) as spool:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, spool.columns))
        writer.writerows([_cell(row.get(column)) for column in spool.columns] for row in spool.rows())
        text.detach()


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or not value.startswith(FORMULA_STARTS):
        return value
    is_number = value[0] in "+-" and value[1:].replace(".", "", 1).isdecimal()
    return value if is_number else f"'{value}"


def _write_parquet(rows: Iterable[Row], file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _Spool(rows) as spool:
        types = {column: _column_type(spool, column) for column in spool.columns}
        schema = pa.schema([(column, kind or pa.string()) for column, kind in types.items()])
        with pq.ParquetWriter(file, schema) as writer:
            for group in spool.groups():
                columns = {
                    column: [row.get(column) if kind else _as_text(row.get(column)) for row in group]
                    for column, kind in types.items()
                }
                writer.write_table(pa.table(columns, schema))


def _column_type(spool: "_Spool", column: str) -> Any:
    """The Arrow type that holds all of a column's values, or None where they must be written as text."""
    import pyarrow as pa

    try:
        schemas = [pa.table({column: [row.get(column) for row in group]}).schema for group in spool.groups()]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(column).type
    except (pa.ArrowException, OverflowError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty struct


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Spool:
    """Rows kept in a temporary file, since a table's columns are known only after its last row."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = rows
        self.columns: dict[str, None] = {}

    def __enter__(self) -> "_Spool":
        self._file = tempfile.TemporaryFile()
        for row in self._rows:
            self.columns |= dict.fromkeys(map(str, row))
            _write_json([row], self._file)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def rows(self) -> Iterator[Row]:
        self._file.seek(0)
        return map(json.loads, self._file)

    def groups(self) -> Iterator[list[Row]]:
        rows = self.rows()
        while group := list(itertools.islice(rows, ROW_GROUP)):
            yield group


_WRITERS: dict[str, Callable[[Iterable[Row], IO[bytes]], None]] = {
    ".jsonl": _write_json,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
}

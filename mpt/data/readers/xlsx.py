"""Excel workbooks. A sheet is a table, whose cells are read as the text that a CSV file would hold."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpt.data.readers.base import OnRead, Reader, Record, split_named
from mpt.data.readers.csv import HEAD_LINES, column_names
from mpt.data.records.fields import field_names, folded
from mpt.data.records.limits import check_expansion
from mpt.errors import InputError
from mpt.extras import require

MAX_ROWS = 1 << 20  # Excel's own limit


class XlsxReader(Reader):
    name = "xlsx"
    title = "an Excel table"
    pattern = re.compile(r"\.xls[xm]$")
    keys = Reader.keys | {"subset"}

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        openpyxl = require("openpyxl", "xlsx", "reading .xlsx files")
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it passes over
        try:
            with zipfile.ZipFile(file) as archive:
                check_expansion(file, file.stat().st_size, sum(each.file_size for each in archive.infolist()))
            with (
                file.open("rb") as stream,
                contextlib.closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book,
            ):
                sheets = {
                    sheet.title: sheet
                    for sheet in book.worksheets
                    if (sheet.sheet_state == "visible" or self.source.subset) and next(_rows(sheet), None)
                }
                tables = [name for name, sheet in sheets.items() if self._names_a_field(sheet)]
                if len(tables) == 1 < len(sheets) and not (self.source.subset or split_named(tables[0])):
                    sheets = {tables[0]: sheets[tables[0]]}
                    self.remarks.setdefault("sheet", f"Only the sheet {tables[0]} holds records.")
                if sheets:
                    yield from self._table(file, sheets[self.choose_table(file, list(sheets), "sheets")])
        except InputError:
            raise
        except Exception as error:  # the archive, the XML parser and openpyxl each raise their own
            raise InputError(
                f"{file}: truncated, locked by a password, or not an .xlsx file ({error}). Save it again."
            ) from None
        on_read(file.stat().st_size)

    def _names_a_field(self, sheet: Any) -> bool:
        head = itertools.islice(_rows(sheet), HEAD_LINES)
        return bool(field_names(self.source.fields) & {folded(cell) for _, cells in head for cell in cells})

    def _table(self, file: Path, sheet: Any) -> Iterator[Record]:
        rows, lead = _rows(sheet), f"{file}, sheet {sheet.title}, row"
        head = list(itertools.islice(rows, HEAD_LINES))
        # A title is a row of one cell, above a row of several that names a field.
        start = next((at for at, (_, cells) in enumerate(head) if sum(map(bool, cells)) > 1), 0)
        known = field_names(self.source.fields)
        named = [bool(known & set(map(folded, cells))) for _, cells in head[: start + 1]]
        if start := start if named[-1] and not any(named[:-1]) else 0:
            remark = f"The header is {lead} {head[start][0]}, and the title above it is left out."
            self.remarks.setdefault("title", remark)
        number, header = head[start]
        names = column_names(header, f"{lead} {number}")
        for number, cells in itertools.chain(head[start + 1 :], rows):
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{lead} {number}: this row has a cell in a column without a header. Name it."
                )
            if cells[: len(names)] == header[: len(names)] and len(names) > 1:
                self.remarks.setdefault("header", f"{lead} {number} repeats the header, and is left out.")
            else:
                fields = dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))
                yield Record(fields, f"{lead} {number}", file.parent)


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row that is not empty."""
    sheet.reset_dimensions()  # some programs write a wrong size, at which openpyxl would stop
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS:
            raise InputError(f"the sheet {sheet.title} is too large: it may have {MAX_ROWS:,} rows.")
        if "".join(cells := list(map(_text, row))).strip():
            yield number, cells


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format or ""):  # shown as 007
        return str(value).zfill(len(cell.number_format))
    return str(value)

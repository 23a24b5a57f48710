"""CSV and TSV tables with a header row, as spreadsheets and programs save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpt.data.readers.base import OnRead, Reader, Record
from mpt.data.readers.files import read_lines
from mpt.data.records.fields import field_names, folded, shown
from mpt.data.records.limits import MAX_COLUMNS, MAX_RECORD_CHARACTERS
from mpt.errors import InputError
from mpt.runs.units import plural

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # for a table of one column; no text holds it
HEAD_LINES = 20  # in which the header must lie
HEAD_CHARACTERS = 1 << 16  # of each of them, which tell a header from a title
DECLARATION = re.compile(r'"?sep=(.)"?\n')  # Excel reads this first line as the delimiter


class CsvReader(Reader):
    name = "csv"
    title = "a table"
    is_text = True
    pattern = re.compile(r"\.(csv|tsv)$")
    keys = Reader.keys | {"delimiter", "quoted", "encoding"}

    def read(self, file: Path, on_read: OnRead) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        lines = read_lines(self, file, on_read, "Split it")
        head = list(itertools.islice(lines, HEAD_LINES))
        if head and head[0].startswith("```"):
            raise InputError(f"{file}:1: remove the Markdown fences around the table.")
        if head and max(map(head[0].count, DELIMITERS)) >= MAX_COLUMNS:
            raise InputError(f"{file}:1: the table is too wide: it may have {MAX_COLUMNS:,} columns.")
        start = self._header_index(file, head)
        if start is None:
            return
        delimiter = self._delimiter(file, head, start)
        rows = self._rows(file, itertools.chain(head[start:], lines), delimiter, start + 1)
        place, header = next(rows, ("", []))
        if not header:
            return
        names, folder = column_names(header, place), file.parent
        for place, cells in rows:
            if (
                cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:] and len(names) > 1
            ):  # files joined with `cat` repeat it
                self.remarks.setdefault("header", f"{place} repeats the header, and is left out.")
            elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{place}: this row has {plural(len(cells), 'cell')}, and the header has {len(names)}. "
                    f"Put quotes around any cell that holds {delimiter!r} or a line break."
                )
            else:
                yield Record(dict(zip(names, cells, strict=False)), place, folder)

    def _header_index(self, file: Path, head: list[str]) -> int | None:
        """The first filled line, or the first that names a field if only titles stand above it."""
        filled = [
            (at, cells)
            for at, line in enumerate(head)
            if (cells := self._filled_cells(line[:HEAD_CHARACTERS]))
        ]
        if head and DECLARATION.fullmatch(head[0]):
            filled = filled[1:]
        if not filled and len(head) == HEAD_LINES:
            raise InputError(f"{file}: its first {HEAD_LINES} lines are empty. Start it with the header.")
        for position, (index, cells) in enumerate(filled):
            named = field_names(self.source.fields) & set(map(folded, cells))
            if named and position and len(cells) > 1:
                remark = f"The header is {file}:{index + 1}, and the title above it is left out."
                self.remarks.setdefault("title", remark)
                return index
            if named or len(cells) > 1:
                break
        return filled[0][0] if filled else None

    def _filled_cells(self, line: str) -> list[str]:
        parts = re.split(
            f"[{re.escape(self.source.delimiter or DELIMITERS)}]", _without_quoted_delimiters(line)
        )
        return [cell for part in parts if (cell := part.strip('" \n'))]

    def _delimiter(self, file: Path, head: list[str], start: int) -> str:
        """The one that the header holds outside quotes. Rows cannot say, as their texts may hold any."""
        if self.source.delimiter:
            return self.source.delimiter
        if declared := DECLARATION.fullmatch(head[0]):
            return declared[1]
        found = [mark for mark in DELIMITERS if mark in _without_quoted_delimiters(head[start])]
        if "\t" in found and ".tsv" in file.name.lower():
            return "\t"
        if len(found) > 1:
            raise InputError(
                f"{file}:{start + 1}: the header holds both {found[0]!r} and {found[1]!r}, so either may "
                f"separate the columns. Set {self.key}.delimiter."
            )
        return found[0] if found else NO_DELIMITER

    def _rows(
        self, file: Path, lines: Iterable[str], delimiter: str, first: int
    ) -> Iterator[tuple[str, list[str]]]:
        """The rows that are not empty, each with the place where it starts."""
        lines = iter(lines)
        header, line, length = next(lines), first, 0

        def measured() -> Iterator[str]:
            nonlocal length
            for text in itertools.chain([header], lines):
                if (length := length + len(text)) > MAX_RECORD_CHARACTERS:
                    raise InputError(
                        f"{file}:{line}: a row may have {MAX_RECORD_CHARACTERS:,} characters at most. "
                        "Split it, or close the quote that is left open in it."
                    )
                yield text

        table = csv.reader(
            measured(),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if self.source.quoted is False else csv.QUOTE_MINIMAL,
            skipinitialspace=f"{delimiter} " in header,
            strict=True,
        )
        try:
            for cells in table:
                if "".join(cells).strip():
                    yield f"{file}:{line}", cells
                line, length = first + table.line_num, 0
        except csv.Error as error:
            raise InputError(
                f"{file}:{line}: a quoted cell in this row does not end properly ({error}). Write a quote "
                f'inside a cell as "". If quotes are plain text in this file, set {self.key}.quoted: false.'
            ) from None


def _without_quoted_delimiters(line: str) -> str:
    return re.sub('"[^"]*"', lambda cell: re.sub(f"[{DELIMITERS}]", " ", cell[0]), line)


def column_names(header: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{place}: {count} columns are named {shown(name)}. Give each its own name.")
    return names

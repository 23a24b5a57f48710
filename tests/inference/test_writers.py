import csv
import io
import json

import pytest

from mpt.inference.writers import ROW_GROUP, print_rows, write_rows


def test_a_csv_keeps_formulas_as_text_and_has_every_rows_columns(tmp_path):
    rows = [{"=a": "=1+1", "b": "-5"}, {"=a": "@x\n,é", "b": -0.5, "c": [{"d": None}]}, {"=a": "-2+3"}]
    write_rows(rows, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["'=a", "b", "c"],
            ["'=1+1", "-5", ""],
            ["'@x\n,é", "-0.5", '[{"d": null}]'],
            ["'-2+3", "", ""],
        ]


def test_json_lines_are_strict_and_unchanged(tmp_path):
    write_rows([{"a": "=1\ud83d", "b": [float("nan")]}], tmp_path / "a.jsonl")
    assert json.loads((tmp_path / "a.jsonl").read_bytes()) == {"a": "=1\ud83d", "b": [None]}


def test_printed_rows_hold_no_control_character_and_mean_the_same():
    row, stream = {"a\x9b": "é\x1b[2J\\\x9b2J\x7f\udc9b"}, io.TextIOWrapper(io.BytesIO())
    print_rows([row], stream)
    line = stream.buffer.getvalue().decode().removesuffix("\n")
    assert line.isprintable() and "é" in line and json.loads(line) == row


def test_parquet_takes_columns_whose_types_show_late_or_differ(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    first, last = {"a": 1, "b": None, "c": 1, "d": {}}, {"a": 0.5, "b": [1.5], "c": "x", "d": {}, "e": "=1"}
    write_rows([*[first] * ROW_GROUP, last], tmp_path / "a.parquet")
    rows = parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert rows[-2:] == [first | {"c": "1", "d": "{}", "e": None}, last | {"d": "{}"}]

"""Excel's files, and records inside a JSON object, as pandas and openpyxl write them."""

import json

import openpyxl
import pandas
import pytest

from mpt.config import FileSource
from mpt.data.record_set import RecordSet
from mpt.errors import InputError

RECORDS = [{"text": f"café, {n}\n€", "label": f"0{n % 2}"} for n in range(12)]
FRAME = pandas.DataFrame(RECORDS)


def read(path, key="data.train", **keys):
    records = RecordSet.find(FileSource(path=str(path), **keys), key)
    return [fields for fields, _ in records.read(records.kind)]


@pytest.mark.parametrize(
    "text",
    [
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table", "records")),
        json.dumps(FRAME.to_dict("list")),
        json.dumps({"version": 1.5, "tags": ["a"], "data": RECORDS, "info": {"a": 1}}, indent=1),
        json.dumps({"test": RECORDS[:1], "train": RECORDS}),
        json.dumps({f"id-{n}": record for n, record in enumerate(RECORDS)}),
    ],
    ids=range(9),
)
def test_records_are_found_inside_a_json_object(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert read(tmp_path / "a.json") == RECORDS


def test_one_record_is_not_taken_for_a_wrapper_and_two_lists_need_a_choice(tmp_path):
    file, record = tmp_path / "a.json", {"messages": [{"role": "user", "content": "a"}]}
    file.write_text(json.dumps(record))
    assert read(file) == [record]
    file.write_text(json.dumps({"old": RECORDS[:1], "new": RECORDS}))
    with pytest.raises(InputError, match=r"the lists old, new. Set data.train.subset"):
        read(file)
    assert read(file, subset="new") == RECORDS


def test_excels_csv_needs_its_encoding_named(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False, encoding="cp1252")
    with pytest.raises(InputError, match=r"a.csv:2: .*data.train.encoding"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", encoding="cp1252") == RECORDS


def test_sheets_named_as_splits_give_one(tmp_path):
    with pandas.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME[:2].to_excel(book, sheet_name="Test")
        FRAME.to_excel(book, sheet_name="Train")
    assert (read(tmp_path / "a.xlsx"), read(tmp_path / "a.xlsx", "data.val")) == (RECORDS, RECORDS[:2])


def test_cells_are_read_as_excel_shows_them_below_a_title(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Reviews"], [], [None, "Text", "Label"], [None, 12.5, 7], [], [None, "a_x000D_\nb", True]):
        book.active.append(row)
    book.active["C4"].number_format = "000"
    book.create_sheet("Empty")
    book.create_sheet("Notes", 0).append(["Exported in May"])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [{"text": "12.5", "label": "007"}, {"text": "a\nb", "label": "true"}]
    (tmp_path / "b.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"b\.xlsx: truncated"):
        read(tmp_path / "b.xlsx")

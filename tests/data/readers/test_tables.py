import gzip

import pytest

from mpt.config import FileSource
from mpt.data.readers import find_reader
from mpt.errors import InputError

ROWS = [
    {"text": 'café; "au", lait', "label": "good"},
    {"text": "two\n\nlines", "label": "bad"},
    {"text": "=1+1", "label": "good"},
]
COMMAS = 'text,label\n"café; ""au"", lait",good\n"two\n\nlines",bad\n=1+1,good\n'
SEMICOLONS = 'text;label\n"café; ""au"", lait";good\n"two\n\nlines";bad\n=1+1;good\n'
TABS = SEMICOLONS.replace(";g", "\tg").replace(";b", "\tb").replace(";l", "\tl")
SAVED = {
    "clean.csv": COMMAS.encode(),
    "semicolons.csv": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs.tsv": TABS.encode(),
    "tabs-in.CSV": TABS.replace("\n", "\r\n").encode("utf-16"),
    "declared.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "empty-rows.csv": (";\n\n" + SEMICOLONS.replace("good\n", "good\n;\n \n")).encode(),
    "empty-columns.csv": COMMAS.replace("d\n", "d,,\n").replace("label\n", "label,,\n").encode(),
    "spaces.csv": COMMAS.replace(",g", ", g").replace(",b", ", b").replace(",l", ", l").encode(),
    "title.csv": f"Reviews of May;\n;\n{SEMICOLONS}".encode(),
    "joined.csv": COMMAS.replace("=1", "\ufefftext,label\n=1").encode(),
    "no-newline.csv": COMMAS.rstrip().encode(),
    "zipped.csv.gz": gzip.compress(COMMAS.encode()),
    "renamed.csv.txt": COMMAS.encode(),
}


def read(file, content, **keys):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    reader, files = find_reader(FileSource(path=str(file), **keys), "data.train")
    return list(reader.records(files))


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, name):
    assert [record.fields for record in read(tmp_path / name, SAVED[name])] == ROWS


def test_a_rows_place_is_the_line_on_which_it_starts(tmp_path):
    records = read(tmp_path / "a.csv", f"\n{COMMAS}")
    assert [record.place.rpartition(":")[2] for record in records] == ["3", "4", "7"]


def test_one_column_keeps_its_commas(tmp_path):
    records = read(tmp_path / "a.csv", 'text\nred, label\n"a\nb"\n')
    assert [record.fields for record in records] == [{"text": "red, label"}, {"text": "a\nb"}]


def test_a_long_cell_and_an_unnamed_index_are_read(tmp_path):
    (record,) = read(tmp_path / "a.csv", f",text\n0,{'a' * 200_000}\n")
    assert record.fields == {"column 1": "0", "text": "a" * 200_000}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "text;label;price, EUR\na;b;1,5\n",
            r"a\.csv:1: the header holds both ',' and ';'.*train\.delimiter",
        ),
        ("text,label\na,b\nred, green,c\n", r"a\.csv:3: this row has 3 cells, and the header has 2"),
        ("text,label\nhalf\nof it,b\n", r"a\.csv:2: this row has 1 cell,"),
        ('text,label\na,b\n"open,c\nd,e\n', r"a\.csv:3: a quoted cell .*quoted: false"),
        ("```csv\ntext,label\na,b\n```", r"a\.csv:1: remove the Markdown fences"),
        ("text,text\na,b\n", r"a\.csv:1: 2 columns are named 'text'"),
        (b"text,label\ncaf\xe9,b\n", r"a\.csv:2: .*Save the file as UTF-8"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", content)


def test_the_keys_that_errors_advise_resolve_them(tmp_path):
    (record,) = read(tmp_path / "a.csv", "text;price, EUR\na;1,5\n", delimiter=";")
    assert record.fields == {"text": "a", "price, EUR": "1,5"}
    (record,) = read(tmp_path / "a.tsv", 'text\tlabel\n"Great" film\t1\n', quoted=False, delimiter="tab")
    assert record.fields == {"text": '"Great" film', "label": "1"}
    with pytest.raises(InputError, match="delimiter does nothing"):
        read(tmp_path / "a.jsonl", "{}", delimiter=";")

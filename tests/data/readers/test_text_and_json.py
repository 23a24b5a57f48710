import gzip
import json
import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpt import cache
from mpt.config import FileSource
from mpt.data import progress
from mpt.data.readers import JsonReader, TextReader
from mpt.data.readers.files import CHUNK_CHARACTERS
from mpt.data.records.limits import MAX_RECORD_CHARACTERS
from mpt.errors import InputError
from tests.support.building import data_of, whole
from tests.support.tiny_hf import write_records

TEXTS = ["café au lait", "one\u2028line", "two\nlines \U0001f600"]
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, (1, 0, 1), strict=True)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVERS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "no-final-newline": lambda text: text.removesuffix("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}
LAYOUTS = {
    "blank-lines": "\n" + LINES.replace("\n", "\n \n"),
    "array": json.dumps(RECORDS),
    "indented-array": json.dumps(RECORDS, indent=2),
    "indented-objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "quoted-labels": LINES.replace(": 1}", ': " 1"}').replace(": 0}", ": 0.0}"),
    "word-labels": LINES.replace(": 1}", ': "yes"}').replace(": 0}", ': "no"}'),
    "boolean-labels": LINES.replace(": 1}", ": true}").replace(": 0}", ": false}"),
}


def decoded(rows):
    return [bytes(token for token in row if token > 0).decode() for row in rows.tolist()]


@pytest.mark.parametrize(
    "content",
    [*(save(LINES) for save in SAVERS.values()), *map(str.encode, LAYOUTS.values())],
    ids=[*SAVERS, *LAYOUTS],
)
def test_records_read_alike_however_they_were_saved(tmp_path, content):
    (file := tmp_path / "my reviews.jsonl").write_bytes(content)
    inputs, labels = whole(data_of(file).train)
    assert (decoded(inputs), labels.tolist()) == (TEXTS, [1, 0, 1])


@pytest.mark.parametrize("saver", SAVERS)
def test_plain_text_reads_alike_and_every_byte_is_a_target_once(tmp_path, saver):
    text = "\n".join(TEXTS) + "\n"
    (file := tmp_path / "book.txt").write_bytes(SAVERS[saver](text))
    inputs, targets = whole(data_of(file, data={"max_length": 8}).train)
    assert inputs.shape[1] == 8
    assert bytes(inputs[targets >= 0].tolist()) == text.encode()
    assert bytes(targets[targets >= 0].tolist()) == text.encode()[1:] + b"\0"


def test_folders_and_globs_are_read_in_name_order(tmp_path):
    (folder := tmp_path / "books [old]").joinpath("more").mkdir(parents=True)
    for name in ("b.txt", "a.txt", "more/c.md", ".hidden"):
        (folder / name).write_text(name)
    assert decoded(whole(data_of(folder).train)[0]) == ["a.txt\nb.txt\nmore/c.md\n"]
    assert decoded(whole(data_of(folder / "*.txt").train)[0]) == ["a.txt\nb.txt\n"]


def test_unpacked_text_has_a_sample_for_each_line_and_packed_records_are_joined(tmp_path):
    (tmp_path / "a.txt").write_text("first\n\nsecond\u2028half")
    lines = data_of({"path": str(tmp_path / "a.txt"), "pack": False}).train
    assert decoded(whole(lines)[0]) == ["first", "second\u2028half"] and lines.lengths.tolist() == [5, 13]
    records = write_records(tmp_path / "a.jsonl", [{"text": "abc"}, {"text": "de"}])
    packed = data_of(records | {"pack": True}, data={"max_length": 3}).train
    assert whole(packed)[1].tolist() == [list(b"bc\0"), list(b"de\0")]


def test_only_the_completion_counts_unless_told_otherwise(tmp_path):
    source = write_records(tmp_path / "a.jsonl", [{"q": "né?", "a": "oui"}])
    source["fields"] = {"prompt": "q", "completion": "a"}
    assert whole(data_of(source).train)[1].tolist() == [[-100] * 3 + list(b"oui\0")]
    assert decoded(whole(data_of(source, data={"train_on": "all"}).train)[1]) == ["é?oui"]


@settings(max_examples=40)
@given(texts=st.lists(st.text(max_size=20), max_size=5), left=st.integers(0, 120), array=st.booleans())
def test_chunk_boundaries_change_nothing(tmp_path_factory, texts, left, array):
    records = [{"text": text, "n": [-1.5e10, True, None]} for text in texts]
    lines = [json.dumps(record, ensure_ascii=left % 2) for record in records]
    content = " " * (CHUNK_CHARACTERS - left) + ("[" + ",\n".join(lines) + "]" if array else "\n".join(lines))
    (file := tmp_path_factory.getbasetemp() / "chunks.json").write_text(content, "utf-8")
    source = FileSource(path=str(file))
    found = list(JsonReader(source, "data.train").records([file]))
    assert [each[:2] for each in found] == [
        (record, f"{file}:{line}") for line, record in enumerate(records, 1)
    ]
    assert (
        "".join(TextReader(source, "data.train").passages(file, lambda _: None))
        == content.removesuffix("\n") + "\n"
    )


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (b'{"text": "open, "label": 1}', "not valid JSON"),
        (b'{"text": "cut", "label": 1', "not valid JSON"),
        (b'{"text": "a"}', 'the field "label" is missing'),
        (b'{"text": null, "label": 1}', "must be a string, not null"),
        (b'{"text": "a", "label": [1]}', "a list of labels"),
        (b'{"text": "a", "label": -1}', "out of range"),
        (b'{"text": "\\ud83d", "label": 1}', "half of a character"),
        (b'{"text": "caf\xe9", "label": 1}', "Save the file as UTF-8"),
        (b'"text"', "must be an object"),
        (b'{"text": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_broken_record_is_reported_with_its_file_and_line(tmp_path, third, message):
    good = b'{"text": "a", "label": 0}\n'
    (file := tmp_path / "a.jsonl").write_bytes(good + b"\n" + third + b"\n" + good)
    with pytest.raises(InputError, match=rf"{re.escape(str(file))}:3: .*{message}"):
        data_of(file)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "abc"},\n{"text": "abc"}', r"a\.json:2: the array is never closed"),
        ("a.json", '{"body": "abc"}', "(?s)has the fields body.*fields: {text: body}"),
        ("a.jsonl", '{"text": "ab"}\n{"text": "ab", "label": 1}', r"a\.jsonl:2: this record has a label"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', r"Use model\.hf"),
        ("a.jsonl", '{"text": " "}', "holds no samples.*being empty"),
        ("a.txt", "", "holds no samples"),
        ("a.ods", "PK", r"does not read \.ods"),
        ("a.txt", None, "no file found"),
    ],
)
def test_unusable_files_get_a_reason(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        data_of(tmp_path / name)


def test_a_mapped_field_that_is_absent_or_idle_is_refused(tmp_path):
    source = write_records(tmp_path / "a.jsonl", [{"text": "abc", "stars": 1}])
    with pytest.raises(InputError, match='asks for "star"'):
        data_of(source | {"fields": {"label": "star"}})
    with pytest.raises(InputError, match=r"fields\.input does nothing"):
        data_of(source | {"fields": {"input": "text"}})


def test_a_word_among_numeric_labels_gets_a_warning(tmp_path):
    records = [{"text": "a", "label": label} for label in (0, 1, "two")]
    (note,) = data_of(write_records(tmp_path / "a.jsonl", records)).notes
    assert note.severity == "warning" and '"two"' in note.message


def test_a_record_over_the_limit_is_refused(tmp_path):
    records = [{"text": "a"}, {"text": "a" * MAX_RECORD_CHARACTERS}]
    with pytest.raises(InputError, match=r"a\.jsonl:2: a record may have 16,777,216 characters"):
        data_of(write_records(tmp_path / "a.jsonl", records))


def test_empty_and_truncated_records_are_counted_each_time(tmp_path):
    pairs = [("a", "b"), ("a", ""), ("a", "b" * 9), ("a" * 9, "b"), ("a", "b" * 8)]
    source = write_records(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    for _ in range(2):
        data = data_of(source, data={"max_length": 6})
        found = {n.code: re.search(r"(\d) of 5 .*jsonl:(\d)", n.message).groups() for n in data.notes}
        assert found == {
            "records-empty": ("1", "2"),
            "records-truncated": ("2", "3"),
            "records-cut-away": ("1", "4"),
        }
        assert data.train.lengths.tolist() == [2, 5, 5]


def test_tokens_are_cached_until_the_file_changes_or_the_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MPT_CACHE_DIR", str(tmp_path / "cache"))
    source = write_records(tmp_path / "a.jsonl", [{"text": "abc"}])
    first = data_of(source)
    (tokens,) = cache.cache_dir("tokens").glob("*/tokens")
    os.utime(tokens, (0, 0))
    assert data_of(source).fingerprint == first.fingerprint and tokens.stat().st_mtime == 0
    assert isinstance(first.train.store.tokens.base, np.memmap)
    tokens.write_bytes(b"a")
    assert decoded(whole(data_of(source).train)[0]) == ["abc"]
    assert data_of(write_records(tmp_path / "a.jsonl", [{"text": "abcd"}])).fingerprint != first.fingerprint
    assert data_of(write_records(tmp_path / "b.jsonl", [{"text": "abc"}])).fingerprint == first.fingerprint


def test_slow_tokenizing_shows_progress_in_whole_lines(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", iter(range(1000)).__next__)
        bar = progress.ProgressBar("Tokenizing", 8)
        for _ in range(7):
            bar.advance(1)
        bar.finish()
    lines = capsys.readouterr().err.split("\n")
    assert "[############------------]  50%" in lines[3] and "100%" in lines[-2]


def test_json_labels_are_not_taken_for_quantities(tmp_path):
    with pytest.raises(InputError, match="Remove `loss`"):
        data_of(write_records(tmp_path / "a.jsonl", RECORDS), loss="bce")


def test_the_fingerprint_covers_every_token_under_a_users_collate(tmp_path):
    def fingerprint(name, second):
        records = [{"text": text} for text in ("aa", second, *["aa"] * 20)]
        keys = {"collate": "tests.support.user_data:as_list"}
        return data_of(write_records(tmp_path / name, records), data=keys).fingerprint

    assert fingerprint("a.jsonl", "aa") != fingerprint("b.jsonl", "ab")

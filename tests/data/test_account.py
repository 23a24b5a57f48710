"""mpt says how it read the data, and warns or refuses where that is probably not what was meant."""

import shutil

import numpy as np
import pytest

from mpt import cache
from mpt.data.records.labels import label_warnings
from mpt.errors import InputError
from tests.support.building import data_of, whole
from tests.support.formats import save_jsonl, saved

SENTENCE = "a sentence that is long enough to be one"


def warnings(data):
    return [note.message for note in data.notes if note.severity == "warning"]


def numbered(tmp_path, make, count=12):
    return saved(tmp_path, "a.jsonl", [make(number) for number in range(count)])


def test_the_format_task_and_fields_are_said_with_and_without_the_caches(tmp_path):
    source = numbered(tmp_path, lambda n: {"Review": "ab", "Label": n % 2} | ({"id": n} if n > 5 else {}))
    for run in range(3):
        if run == 2:
            shutil.rmtree(cache.cache_dir("surveys"))
        data = data_of(source | {"fields": {"text": "review"}})
        assert [note.message for note in (*data.readings, *data.notes)] == [
            "data.train: read a.jsonl as JSON records, for the task classification. "
            "12 records: labelled texts. "
            "Fields used: Review (as text), Label; ignored: id. Classes, in order: 0 to 1."
        ]


@pytest.mark.parametrize("name", ["labels", "Label", " LABEL"])
def test_a_label_is_found_however_it_is_spelt(tmp_path, name):
    assert data_of(numbered(tmp_path, lambda n: {"text": "ab", name: n % 2})).class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("make", "fields", "message"),
    [
        (lambda n: {"text": "ab", "lable": n % 2}, {}, "fields: {label: lable}"),
        (lambda n: {"text": "ab", "class_name": "cat"}, {}, "fields: {label: class_name}"),
        (lambda n: {"text": "ab", "is_spam": n > 4}, {}, "fields: {label: is_spam}"),
        (lambda n: {"text": "ab"} | ({"Label": 1} if n == 7 else {}), {}, "a.jsonl:8"),
        (lambda n: {"text": "ab", "toxic": float(n % 2)}, {}, "fields: {label: toxic}"),
        (lambda n: {"prompt": "a", "completion": "b", "correct": n > 0}, {}, "true or false"),
        (lambda n: {"prompt": "a", "completion": "b", "weight": 0}, {}, 'the field "weight"'),
        (lambda n: {"text": "ab", "gist": SENTENCE}, {}, "The model sees only text"),
        (lambda n: {"prompt": "a", "completion": "b", "label": n % 2}, {}, "whatever its label"),
        (lambda n: {"prompt": "a", "completion": "b", "rejected": "c"}, {}, "model.task: dpo"),
        (lambda n: {"instruction": "a", "inpit": "c", "output": "b"}, {}, 'rename it to "input"'),
    ],
)
def test_an_ignored_field_that_looks_meant_gets_a_warning_until_it_is_listed(tmp_path, make, fields, message):
    source = numbered(tmp_path, make) | {"fields": fields}
    (warning,) = warnings(data_of(source))
    assert message in warning
    assert warnings(data_of(source | {"ignore": [warning.split('"')[1]]})) == []


def test_metadata_and_a_named_task_get_no_warning(tmp_path):
    extras = {"url": "a/b", "title": SENTENCE, "meta": {"a": 1}, "notes": ""}
    source = numbered(tmp_path, lambda n: {"text": "ab", "id": n, "source": f"site {n % 2}"} | extras)
    assert warnings(data_of(source)) == []
    assert "which no record has" in warnings(data_of(source | {"ignore": "sauce"}))[0]
    data = data_of(numbered(tmp_path, lambda n: {"text": "ab", "label": n % 2}), model={"name": "gpt"})
    assert warnings(data) == [] and "ignored: label" in data.readings[0].message


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_answer_marked_false_is_not_learnt_unasked(tmp_path, name):
    source = saved(
        tmp_path, name, [{"prompt": "a", "completion": "b", "label": flag} for flag in (True, False)]
    )
    with pytest.raises(InputError, match=r':[23]: "label" is false'):
        data_of(source)
    assert data_of(source | {"ignore": ["label"]}).train.size == 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["good", "bad"] * 20 + ["good."], 'a.jsonl:41). If it means "good"'),
        (["positive", "negative"] * 20 + ["postive"] * 3, 'If it means "positive"'),
        (["not spam", "spam"] * 4 + ["not_spam"] * 3, 'If it means "not spam"'),
        (["good", "bad", "good", "ｇｏｏｄ"], 'If it means "good"'),
        ([0, 1] * 20 + [2], 'The label "2" is a class of its own'),
        ([f"id{number % 30}" for number in range(31)], "30 different labels"),
        (["toxic"] * 3 + ["nontoxic"] * 40 + ["A+", "A-", "A"] * 2, None),
        (["good", "bad", "good", "fair"], None),
    ],
)
def test_a_label_that_looks_like_a_slip_gets_a_warning(tmp_path, labels, message):
    np.savez(tmp_path / "a.npz", x=np.zeros((len(labels), 2)), y=labels)
    found = warnings(data_of(saved(tmp_path, "a.jsonl", [{"text": "a", "label": label} for label in labels])))
    assert [message in warning for warning in found] == [True] * bool(message)
    assert len(warnings(data_of(tmp_path / "a.npz"))) == len(found)


@pytest.mark.parametrize(
    "name", ["a.jsonl.txt", "a.jl", "a.jsonl-00000-of-00002", "a.JSON.3", "a.jsonl.gz.1"]
)
def test_json_lines_are_known_under_other_names(tmp_path, name):
    save_jsonl(tmp_path / name, [{"text": "a", "label": number} for number in (0, 1)])
    assert data_of(tmp_path / name).class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("content", "meant"),
    [('{"text": "ab"}\n', "json"), ('[\n {\n  "text": "ab"}]', "json"), ("Text\tid\nab\t1\n", "csv")],
)
def test_records_are_not_learnt_as_raw_text_unasked(tmp_path, content, meant):
    (file := tmp_path / "export.txt").write_text(content)
    with pytest.raises(InputError, match=f"format: {meant} to read them"):
        data_of(file)
    assert whole(data_of({"path": str(file), "format": meant}).train)[0].tolist() == [list(b"ab")]
    assert whole(data_of({"path": str(file), "format": "text"}).train)[0][0, 0] == ord(content[0])


@pytest.mark.parametrize(
    ("kept", "left", "severity"),
    [
        (["README.md", "a.md"], ["a.md~", "desktop.ini", "Thumbs.db", "__MACOSX/a.md"], "info"),
        (["a.md", "b.txt", "c.md"], ["logo.svg", "site.css", "photo.png", "package.json"], "warning"),
        (["a.c", "a.h", "notes.md"], ["a.c.orig"], "info"),
    ],
)
def test_a_folders_strays_are_left_out_and_named(tmp_path, kept, left, severity):
    for name in kept + left:
        (file := tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    data = data_of(tmp_path / "docs")
    assert bytes(whole(data.train)[0][0].tolist()).decode().replace("\0", "").split() == kept
    assert data_of(tmp_path / "docs" / "**").fingerprint == data.fingerprint
    (note,) = data.notes
    assert note.severity == severity and all(name in note.message for name in left)


def test_the_tags_of_one_entity_are_not_taken_for_slips():
    labels = {"O": (3000, "a:1"), "I-French": (2500, "a:1"), "B-French": (400, "a:1"), "I-Frnech": (2, "a:9")}
    [warning] = label_warnings(labels)
    assert '"I-Frnech"' in warning.message

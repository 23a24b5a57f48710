import pytest

from mpt.config import FileSource
from mpt.data.record_set import RecordSet
from mpt.errors import InputError
from tests.support.formats import SAVERS, saved

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SYSTEM, RUDE = {"role": "system", "content": "Be kind"}, {"role": "assistant", "content": "Go"}
TOOLS = [
    {"name": "time", "parameters": {"zone": "string"}},
    {"name": "add", "parameters": {"a": "number"}},
]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
TURNS = [
    {"from": "system", "value": "Be kind"},
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
]
PREFERENCE = {"prompt": [USER], "chosen": [ANSWER], "rejected": [RUDE]}
TEXTS = {"prompt": "Q: a?", "chosen": " yes", "rejected": " yet no"}

# A record as the file has it, its kind, and what a task gets if that differs.
CASES = {
    "text": ({"text": "[1, 2]"}, "text", None),
    "labelled": ({"Text": "a", "labels": 1}, "labelled", {"text": "a", "label": "1"}),
    "completion": ({"prompt": "a ", "completion": '[{"role": "admin"}]'}, "completion", None),
    "messages": ({"messages": [USER, CALL, ANSWER], "tools": TOOLS}, "messages", None),
    "system": ({"system": "Be kind", "messages": [USER]}, "messages", {"messages": [SYSTEM, USER]}),
    "sharegpt": ({"conversations": TURNS}, "messages", {"messages": [SYSTEM, USER, ANSWER]}),
    "prompted": (
        {"prompt": [USER, RUDE, USER], "completion": [ANSWER]},
        "messages",
        {"messages": [USER, RUDE | {"weight": 0}, USER, ANSWER]},
    ),
    "alpaca": (
        {"instruction": "Add", "input": "1 1", "output": "2", "text": "all of it"},
        "completion",
        {"prompt": "Add\n\n1 1\n\n", "completion": "2"},
    ),
    "preference": (TEXTS, "preference", None),
    "preference-joined": ({"chosen": "Q: a? yes", "rejected": "Q: a? yet no"}, "preference", TEXTS),
    "preference-chat": (PREFERENCE, "preference", None),
    "preference-mixed": ({"prompt": [USER], "chosen": "Hello", "rejected": "Go"}, "preference", PREFERENCE),
    "preference-repeated": (
        {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": [USER, RUDE]},
        "preference",
        PREFERENCE,
    ),
    "pairs": ({"anchor": "a", "positive": "b", "negative": "c"}, "pairs", None),
}


def read(source, **keys):
    records = RecordSet.find(FileSource(**source), "data.train", **keys)
    return records.kind, [fields for fields, _ in records.read(records.kind)]


@pytest.mark.parametrize("name", SAVERS)
def test_every_layout_reads_alike_in_every_format(tmp_path, name):
    for case, (record, kind, fields) in CASES.items():
        (folder := tmp_path / case).mkdir()
        assert read(saved(folder, name, [record] * 3)) == (kind, [fields or record] * 3), case


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_an_optional_field_may_be_in_some_records_only(tmp_path, name):
    records = [{"instruction": "a", "output": "b"}, {"instruction": "a", "input": "c", "output": "b"}]
    assert [fields["prompt"] for fields in read(saved(tmp_path, name, records))[1]] == ["a\n\n", "a\n\nc\n\n"]


def test_fields_maps_other_names_and_the_error_shows_how(tmp_path):
    source = saved(tmp_path, "a.jsonl", [{"instruction": "a", "about": "c", "reply": "b"}])
    with pytest.raises(InputError, match=r"as in fields: \{"):
        read(source)
    source["fields"] = {"input": "about", "output": "reply"}
    assert read(source)[1] == [{"prompt": "a\n\nc\n\n", "completion": "b"}]


def test_the_task_chooses_among_layouts_that_all_fit(tmp_path):
    source = saved(tmp_path, "a.jsonl", [PREFERENCE | {"messages": [USER, ANSWER]}])
    assert (read(source)[0], read(source, kinds=["preference"])[0]) == ("messages", "preference")


@pytest.mark.parametrize(
    ("record", "kind", "fields"),
    [
        ({"text": "a", "label": ""}, "labelled", {"text": "a"}),
        ({"prompt": "a"}, "completion", {"prompt": "a"}),
        ({"instruction": "a"}, "completion", {"prompt": "a\n\n"}),
    ],
)
def test_answers_are_optional_for_prediction(tmp_path, record, kind, fields):
    assert read(saved(tmp_path, "a.csv", [record]), answers=False) == (kind, [fields])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"Text": "a", "TEXT": "b"}, 'both "Text" and "TEXT" may be the text'),
        ({"messages": "[{'role': "}, "must be a list of messages"),
        ({"chosen": "yes", "rejected": "no"}, 'has no "prompt"'),
        ({"system": "Be rude", "messages": [SYSTEM]}, "differs from the system message"),
        ({"image": "scheme://host/a.png", "label": 1}, "downloads no images"),
    ],
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=rf"a\.jsonl:1: .*{message}"):
        read(saved(tmp_path, "a.jsonl", [record]))

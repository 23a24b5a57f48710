"""Records that are already tokens, as TRL takes them."""

import pytest

from mpt.errors import InputError
from tests.support.building import data_of, whole
from tests.support.tiny_hf import save_gpt, write_records

pytest.importorskip("transformers")
IDS, NO = [5, 6, 7, 8], -100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return {"hf": save_gpt(tmp_path_factory.mktemp("gpt"))}


@pytest.mark.parametrize(
    ("fields", "labels"),
    [
        ({}, [6, 7, 8]),
        ({"labels": [NO, NO, 7, 8], "completion_mask": [1, 1, 1, 0], "text": "a cat"}, [NO, 7, 8]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [1, 1, 1, 0]}, [NO, 7, NO]),
        ({"attention_mask": [1, 1, 1, 0]}, [6, 7]),
    ],
)
def test_tokens_are_taken_as_they_are_and_learnt_where_they_are_marked(tmp_path, model, fields, labels):
    data = data_of(write_records(tmp_path / "a.jsonl", [{"input_ids": IDS, **fields}]), model=model)
    batch = whole(data.train)
    assert batch["input_ids"].tolist() == [IDS[: len(labels) + 1]]
    assert (batch["labels"][0, 1:].tolist(), data.task.name) == (labels, "causal-lm")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": [5, 9999]}, "holds 9999"),
        ({"labels": [6, 7, 8, NO]}, "must be -100, or the token"),
        ({"completion_mask": [1]}, "has 1 values"),
        ({"seq_lengths": [2, 2]}, "packs several"),
        ({"label": 1}, "needs the text"),
    ],
)
def test_tokens_that_cannot_be_learnt_are_refused_with_their_line(tmp_path, model, fields, message):
    with pytest.raises(InputError, match=f"a.jsonl:1: .*{message}"):
        data_of(write_records(tmp_path / "a.jsonl", [{"input_ids": IDS} | fields]), model=model)

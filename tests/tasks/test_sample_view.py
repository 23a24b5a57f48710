import pytest

from mpt.tasks.sample_view import view_samples
from tests.support.building import data_of
from tests.support.cli import run_mpt
from tests.support.formats import saved
from tests.support.oracle import toy
from tests.support.tiny_hf import save_distilbert, save_gpt

TURNS = [("user", "the cat"), ("assistant", "café"), ("user", "a dog"), ("assistant", "ran")]


def viewed(train, count=1, **keys):
    data = data_of(train, **keys)
    return [
        {part.name: (part.summary, part.pieces) for part in sample.parts}
        for sample in view_samples(data.train, data.task, count)
    ]


def test_a_conversation_is_shown_through_its_template_with_the_answers_counted(tmp_path):
    source = saved(tmp_path, "a.jsonl", [{"messages": [{"role": r, "content": c} for r, c in TURNS]}])
    (sample,) = viewed(source, 5, model={"hf": save_gpt(tmp_path / "model")})
    assert list(sample) == ["input_ids"]
    assert sample["input_ids"][1] == [
        ("user:\nthe cat<end>assistant:\n", False),
        ("café<end>", True),
        ("user:\na dog<end>assistant:\n", False),
        ("ran<end>", True),
    ]


def test_a_classifiers_sample_has_its_markers_and_its_class(tmp_path):
    source = saved(tmp_path, "a.csv", [{"text": "the yak", "label": "good"}, {"text": "a", "label": "bad"}])
    assert viewed(source, model={"hf": save_distilbert(tmp_path / "model")}) == [
        {"input_ids": ("4 tokens", [("[CLS] the [UNK] [SEP]", False)]), "labels": ("int64: 1 (good)", [])}
    ]


def test_a_character_is_not_torn_where_the_counted_bytes_begin(tmp_path):
    (sample,) = viewed(saved(tmp_path, "a.csv", [{"text": "éa"}]))
    assert sample == {"tokens": ("4 tokens, 3 counted", [("", False), ("éa<end>", True)])}


@pytest.mark.parametrize("dataset", ["Numbered", "Stream"])
def test_your_own_samples_are_outlined(dataset):
    second = viewed(toy(dataset), 2)[1]
    assert list(second) == ["inputs", "label", "index", "noise"] and second["index"] == ("int64: 1", [])
    assert viewed(toy("images"))[0]["input"][0].startswith("float32 (")


def test_check_prints_the_samples_and_how_the_data_was_read(tmp_path):
    saved(tmp_path, "a.csv", [{"prompt": "2 and 2?", "completion": " It's [b]4", "id": n} for n in range(3)])
    (tmp_path / "a.yaml").write_text("model: gpt\ndata: {train: a.csv}\ndistributed: {workers: 1}")
    output = run_mpt("check", "a.yaml", "--samples", "2", cwd=tmp_path).output
    assert output.count("2 and 2?[[ It's [b]4<end>]]") == 2
    assert "read a.csv as a table, for the task causal-lm" in output and "ignored: id" in output

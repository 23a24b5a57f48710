"""Data is read as what it is: splits stay apart, labels keep their spelling, and no part is dropped."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from mpt import cache
from mpt.config import FileSource
from mpt.config.sources import Reading
from mpt.data.record_set import RecordSet
from mpt.errors import InputError
from mpt.tasks.build import build_data
from mpt.tasks.reference_cache import cached_rows
from tests.support.building import as_stored_earlier, configure, data_of, whole
from tests.support.formats import save_jsonl, saved

TEMPLATED = SimpleNamespace(tokenizer=SimpleNamespace(chat_template="any"), takes_pictures=False)


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


Q, A, BAD, SYSTEM = said("user", "q"), said("assistant", "a"), said("assistant", "bad"), said("system", "s")
EARLIER = [said("user", "q0"), said("assistant", "a0")]
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}
PREFERS = {"prompt": [Q], "chosen": [A], "rejected": [BAD]}
CALL = {"name": "tide", "arguments": {}}


def read(source, key="data.train", **keys):
    records = RecordSet.find(FileSource(**source), key, **keys)
    return [fields for fields, _ in records.read(records.kind)]


def texts_of(source):
    return [bytes(row[row > 0].tolist()).decode() for row in whole(source)[0]]


def draw(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (8, 8), (number, 0, 0))
        image.paste("white", (4, 0, 8, 8))
        image.save(folder / name)
    return {"path": str(folder)}


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"conversation": [{"human": "q", "assistant": "a"}], "system": "s"}, {"messages": [SYSTEM, Q, A]}),
        ({"query": "q", "response": "a", "history": [["q0", "a0"]]}, {"messages": [*EARLIER, Q, A]}),
        ({"input": "q", "output": "a"}, {"messages": [Q, A]}),
        (
            {"instruction": "q", "output": "a", "system": "s", "history": [["q0", "a0"]]},
            {"messages": [SYSTEM, *EARLIER, Q, A]},
        ),
        ({"instruction": "q", "context": "c", "response": "a"}, {"messages": [said("user", "q\n\nc"), A]}),
        ({"prompt": "q", "completion": "a", "system": "s"}, {"prompt": "s\n\nq", "completion": "a"}),
        ({"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "bad"}}, PREFERS),
        ({"messages": [Q], "chosen": A, "rejected": BAD, "system": "s"}, PREFERS | {"prompt": [SYSTEM, Q]}),
        (
            {"instruction": "q", "input": "", "chosen": "a", "rejected": "bad", "history": [["q0", "a0"]]},
            PREFERS | {"prompt": [*EARLIER, Q]},
        ),
        (
            {"system": "s", "question": "q", "chosen": "a", "rejected": "bad"},
            PREFERS | {"prompt": [SYSTEM, Q]},
        ),
        ({"messages": [*EARLIER, Q, A], "rejected_response": "bad"}, PREFERS | {"prompt": [*EARLIER, Q]}),
        ({"messages": [Q, A], "rejected_messages": [Q, BAD]}, PREFERS),
        ({"query": "q", "response": "a", "rejected_response": "bad"}, PREFERS),
        ({"messages": [Q], "label": 1}, {"text": "q", "label": "1"}),
        ({"messages": [A]}, {"text": "a"}),
        (
            {"text": "a", "text_pair": "b", "labels": ["x", 2]},
            {"text": "a", "text_pair": "b", "label": ["x", "2"]},
        ),
        ({"premise": "a", "hypothesis": "b", "label": 1}, {"text": "a", "text_pair": "b", "label": "1"}),
        ({"sentence1": "a", "sentence2": "b", "score": 0.5}, {"text": "a", "text_pair": "b", "label": "0.5"}),
        ({"tokens": ["a", "b"], "ner_tags": [0, 3]}, {"tokens": ["a", "b"], "tags": ["0", "3"]}),
        (
            {"anchor": "q", "positive": "a", "negative_1": "b", "negative_2": "c"},
            {"anchor": "q", "positive": "a", "negatives": ["b", "c"]},
        ),
        (
            {"query": "q", "pos": ["a", "b"], "neg": ["c", "d"], "pos_scores": [1, 2], "prompt": "Find: "},
            {"anchor": "Find: q", "positive": "a", "positives": ["a", "b"], "negatives": ["c", "d"]},
        ),
        (
            {"messages": [Q], "positive_messages": [[A]], "negative_messages": [[BAD], [SYSTEM]]},
            {"anchor": "q", "positive": "a", "negatives": ["bad", "s"]},
        ),
        (
            {"messages": [Q, *[said("tool_call", json.dumps(CALL))] * 2, said("tool_response", "5"), A]},
            {"messages": [Q, said("assistant", "", tool_calls=[CALL, CALL]), said("tool", "5"), A]},
        ),
        (
            {"messages": [Q, BAD | {"loss": False}, Q, A | {"loss": True}]},
            {"messages": [Q, BAD | {"weight": 0}, Q, A]},
        ),
        ({"conversations": [HUMAN, GPT | {"train": "false"}]}, {"messages": [Q, A | {"weight": 0}]}),
        ({"instruction": "q", "output": " "}, {"messages": [Q, said("assistant", " ", weight=0)]}),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "pandas.csv"])
def test_other_tools_layouts_are_read_with_all_their_fields(tmp_path, name, record, wanted):
    assert read(saved(tmp_path, name, [record]), pretrained=TEMPLATED) == [wanted]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"context": "c"}, "would not reach"),
        ({"videos": ["a.mp4"]}, "would not reach"),
        ({"kto_tag": False}, "to avoid"),
    ],
)
def test_a_record_that_would_be_learnt_wrongly_is_refused(tmp_path, extra, message):
    source = saved(tmp_path, "a.jsonl", [{"messages": [Q, A], "context": "q"}, {"messages": [Q, A]} | extra])
    with pytest.raises(InputError, match=f"a.jsonl:2: .*{message}"):
        read(source)
    assert len(read(source | {"ignore": list(extra)})) == 2


@pytest.mark.parametrize(
    "form",
    ["{s}ing/{c}/1.png", "seg_{s}/seg_{s}/{c}/1.png", "{c}/{s}/1.png", "{c}/{s}_1.png", "all/{s}/{c}/1.png"],
)
def test_image_folders_named_as_splits_are_no_classes(tmp_path, form):
    source = draw(tmp_path / "p", *(form.format(s=s, c=c) for s in ("train", "test") for c in ("a", "b")))
    for key, split in (("data.train", "train"), ("data.val", "test")):
        found = [
            (str(each["image"].relative_to(tmp_path / "p")), each["label"]) for each in read(source, key)
        ]
        assert found == [(form.format(s=split, c=c), c) for c in ("a", "b")]


@pytest.mark.parametrize(
    "held",
    [
        "test/1.png",
        "Validation/cat/1.png",
        "valid/dog/1.png",
        "test_images/1.png",
        "test_set/1.png",
        "test_data/cat/1.png",
        "pets_test/cat/1.png",
        "cat/test/1.png",
    ],
)
def test_a_split_beside_the_classes_is_no_class(tmp_path, held):
    data = data_of(draw(tmp_path / "p", "cat/1.png", "dog/1.png", held))
    assert (data.class_names, data.train.size) == (["cat", "dog"], 2)


def test_what_only_looks_like_a_split_or_a_gap_is_a_class(tmp_path):
    source = draw(tmp_path / "p", "invalid/1.png", "unsure/1.png", "valid/1.png")
    assert data_of(source).class_names == ["invalid", "unsure", "valid"]
    for labels in (["EU", "NA"], ["+", "-"], ["Sci/Tech", "World"], ["good", "very good"]):
        source = saved(tmp_path, "a.csv", [{"text": "a", "label": name} for name in labels])
        assert data_of(source).class_names == labels


def test_a_class_may_be_called_train(tmp_path):
    source = draw(tmp_path / "p", "car/1.png", "test_tube/1.png", "train/1.png")
    assert data_of(source).class_names == ["car", "test_tube", "train"]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "test"),
        ("x_train-01", "x_dev-01"),
        ("data", "test"),
        ("KDDTrain", "KDDTest"),
        ("a", "a_test"),
        ("train", "holdout"),
        ("train", "held_out"),
        ("reviews", "test_data"),
        ("reviews", "Test Set"),
        ("reviews", "validation_data"),
        ("reviews_2023", "reviews_test"),
        ("train_val", "test"),
    ],
)
@pytest.mark.parametrize("glob", ["", "*.jsonl"])
def test_files_named_as_splits_give_one(tmp_path, names, glob):
    (folder := tmp_path / "d").mkdir()
    for name in names:
        save_jsonl(folder / f"{name}.jsonl", [{"text": name}])
    source = {"path": str(folder / glob)}
    assert [read(source), read(source, "data.val")] == [[{"text": name}] for name in names]
    assert build_data(as_stored_earlier(tmp_path, configure(source))).train.size == 2


def folder_of(tmp_path, names):
    """A folder in which the text of each file is its own name."""
    for name in names:
        (file := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"text\n{name}\n" if name.endswith(".csv") else f"{name}\n")
    return {"path": str(tmp_path / "d")}


@pytest.mark.parametrize(
    ("kept", "left"),
    [
        (["reviews.csv"], ["test.csv", "dev_v2.csv"]),
        (["reviews_2023.csv", "reviews_2024.csv"], ["reviews_test.csv"]),
        (["de/a.csv", "en/a.csv"], ["en/test.csv", "test_data/b.csv"]),
        (["training_data/train.csv"], ["training_data/test.csv"]),
        (["corpus.txt"], ["corpus_test.txt"]),
        (["a.txt", "b.txt", "wiki_train.txt"], ["wiki_test.txt"]),
        (["a.txt", "b.txt", "blood.txt", "blood_test.txt", "night_train.txt"], []),
        (["a.py", "a_test.py"], []),
        (["docs/dev/a.md", "docs/index.md", "docs/testing.md", "docs/usage.md", "docs/z.md"], []),
        (["a.md", "api/evaluation.md", "api/training.md", "tests/b.md", "x.md"], []),
        (["code.csv", "train.csv", "unit_tests.csv"], []),
    ],
)
def test_only_the_training_files_of_a_folder_are_read(tmp_path, kept, left):
    assert [each["text"] for each in read(folder_of(tmp_path, kept + left))] == kept


@pytest.mark.parametrize("names", [("a.csv", "b.csv", "imdb_test.csv"), ("book.txt", "my_test.txt")])
def test_a_file_that_may_be_a_split_is_refused(tmp_path, names):
    source = folder_of(tmp_path, names)
    with pytest.raises(InputError, match=f"{names[-1]} may be the split test"):
        read(source)
    assert len(read(source, reading=Reading(splits="join"))) == len(read(source, "INPUT")) == len(names)


def test_a_split_beside_a_class_that_is_named_like_one_is_refused(tmp_path):
    source = draw(tmp_path / "p", "bus/1.png", "car/1.png", "train/1.png", "test_images/1.png")
    with pytest.raises(InputError, match="test_images may be the split test"):
        read(source)


def marked(tmp_path, name, field, values):
    return saved(tmp_path, name, [{"text": str(at), field: value} for at, value in enumerate(values)])


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("partition", ["train.", "test", "\uff34raining"]),
        ("dataset_split", ["train_set", "held-out", "train"]),
        ("set", ["train", "test", None]),
        ("phase", [None, "val", "train"]),
        ("stage", ["trainval", "test", "trainval"]),
        ("split", [None, "test", None]),
        ("isTrain", [1, 0, 1]),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_field_is_known_to_name_splits_by_its_values(tmp_path, name, field, values):
    source = marked(tmp_path, name, field, values)
    assert [read(source), read(source, "data.val")] == [[{"text": "0"}, {"text": "2"}], [{"text": "1"}]]
    assert len(read(source, reading=Reading(splits="join"))) == len(read(source | {"ignore": [field]})) == 3


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("is_valid", [False, True]),
        ("is_test", [False, True]),
        ("set", ["train", "extra", "test"]),
        ("type", [None, "test"]),
        ("source", ["train", "test"]),
    ],
)
def test_a_field_that_may_name_splits_is_refused_until_the_source_says(tmp_path, field, values):
    source = marked(tmp_path, "a.csv", field, values)
    with pytest.raises(InputError, match=f'"{field}" may divide the records'):
        read(source)
    assert read(source | {"split": "train"}) == [{"text": "0"}]
    assert len(read(source | {"ignore": [field]})) == len(values)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("label", ["train", "test"]),
        ("kind", ["train", "bus", "test tube"]),
        ("status", ["valid", None]),
        ("env", ["dev", "test"]),
        ("valid", [True, False]),
        ("test", [0, 1, 2]),
        ("tests", [0, 1]),
        ("notes", [*[None] * 99, "test"]),
        ("category", ["Training", "Testing", "Billing"]),
        ("source", ["gsm8k_train", "mmlu_dev"]),
    ],
)
def test_a_field_that_only_looks_like_splits_leaves_nothing_out(tmp_path, field, values):
    assert len(read(marked(tmp_path, "a.csv", field, values))) == len(values)


def test_a_records_origin_leaves_nothing_out_of_a_split_that_is_already_chosen(tmp_path):
    for name, key in ("train.csv", "data.train"), ("test.csv", "data.val"):
        (tmp_path / name).write_text("text,original_split\na,train\nb,test\n")
        assert len(read({"path": str(tmp_path / name)}, key)) == 2
    records = [{"text": "a", "split": "train", "subset": each} for each in ("train", "test")]
    assert len(read(saved(tmp_path, "a.csv", records))) == 2


def test_a_split_that_only_late_records_name_is_left_out_even_of_a_training_file(tmp_path):
    (folder := tmp_path / "d").mkdir()
    save_jsonl(folder / "train.jsonl", [*[{"text": "a"}] * 600, {"text": "b", "split": "test"}])
    save_jsonl(folder / "dev.jsonl", [{"text": "c"}])
    for source in {"path": str(folder / "train.jsonl")}, {"path": str(folder), "split": "train"}:
        assert read(source) == [{"text": "a"}] * 600
        assert "By split, the records of test are left out." in data_of(source).readings[0].message


def test_a_field_of_another_name_gives_a_split_only_if_all_its_values_are_splits(tmp_path):
    for values, count in (["Training", "PublicTest"], 1), (["train", "bus"], 2):
        assert len(read(saved(tmp_path, "a.csv", [{"text": "a", "Usage": each} for each in values]))) == count


def test_a_field_that_names_splits_gives_one(tmp_path):
    source = saved(tmp_path, "a.csv", [{"text": s, "Split": s} for s in ("test", "Train", "dev")])
    found = [read(source), read(source, "data.val"), read(source | {"split": "test"})]
    assert found == [[{"text": "Train"}], [{"text": "dev"}], [{"text": "test"}]]


@pytest.mark.parametrize(
    "labels",
    [["001", "002"], ["09", "10"], ["+1", "-1"], ["02134", "90210"], ["250", "250.0", "250.00", "V10"]],
)
def test_a_label_keeps_its_spelling(tmp_path, labels):
    assert (
        data_of(saved(tmp_path, "a.csv", [{"text": "a", "label": n} for n in labels])).class_names == labels
    )


def test_the_spellings_of_a_whole_number_are_one_class_among_numbers_or_if_loose(tmp_path):
    def labelled(name, labels, **keys):
        return data_of(saved(tmp_path, name, [{"text": "a", "label": n} for n in labels]), **keys)

    data = labelled("a.csv", [*["0", "1"] * 20, "1.0", "0.00"])
    assert (data.class_names, whole(data.train)[1][-2:].tolist(), data.notes) == (["0", "1"], [1, 0], [])
    loose = labelled("a.jsonl", ["250", "250.0", "V10"], data={"reading": {"labels": "loose"}})
    assert loose.class_names == ["250", "V10"]


@pytest.mark.parametrize(
    "label",
    [
        "a & b",
        "a+b",
        "a\nb",
        "a and b",
        "N/A",
        "NaN",
        "unlabeled",
        "a;b",
        "b, c",
        "2,5",
        "NA",
        "-",
        "a b",
        "b/a",
    ],
)
def test_what_is_no_class_or_several_is_refused(tmp_path, label):
    source = saved(tmp_path, "a.csv", [{"text": "x", "label": n} for n in ("a", "b", label)])
    with pytest.raises(InputError, match=r"a.csv:4: the label .* (no class|several)"):
        data_of(source)
    assert label in data_of(source, data={"reading": {"labels": "loose"}}).class_names


def test_copies_stay_on_one_side_and_a_stored_run_keeps_its_split_and_classes(tmp_path):
    records = [{"text": f"t{n % 20}", "label": f"0{1 + n % 2}"} for n in range(60)]
    config = configure(saved(tmp_path, "a.csv", records), data={"val_fraction": 0.2})
    data = build_data(config)
    assert data.val.size == 12 and not set(texts_of(data.train)) & set(texts_of(data.val))
    earlier = build_data(as_stored_earlier(tmp_path, config))
    assert earlier.val.indices.tolist() == sorted(np.random.RandomState(0).permutation(60)[:12])
    assert earlier.class_names == ["0", "1", "2"]
    assert "validation-copies" in [note.code for note in earlier.notes]


def test_copies_among_arrays_and_images_are_found(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(40.0).reshape(20, 2) % 10, y=np.arange(20) % 2)
    data = data_of(tmp_path / "a.npz", data={"val_fraction": 0.2})
    assert not set(whole(data.train)[0][:, 0].tolist()) & set(whole(data.val)[0][:, 0].tolist())
    train, val = (
        draw(tmp_path / "p", "a/1.png", "b/1.png"),
        draw(tmp_path / "q", "a/2.png", "a/3.png", "b/4.png"),
    )
    assert any(
        "2 of 3 validation samples" in note.message for note in data_of(train, data={"val": val}).notes
    )


def test_a_stored_run_reads_its_records_as_it_began(tmp_path):
    reading = as_stored_earlier(tmp_path, configure({"path": "a.jsonl"})).data.reading
    turns = [Q, BAD | {"loss": False}, Q, said("assistant", "")]
    for record, wanted in [
        ({"messages": turns, "rejected_response": "bad"}, turns),
        ({"instruction": "q", "output": "a", "history": [["q0", "a0"]]}, [Q, A]),
    ]:
        found = read(saved(tmp_path, "a.jsonl", [record]), pretrained=TEMPLATED, reading=reading)
        assert found == [{"messages": wanted}]


def test_images_are_mirrored_only_if_asked_or_in_a_stored_run(tmp_path):
    def mirrored(config):
        train = build_data(config).train
        return any(train.fetch(np.arange(1), epoch)[0][0, 1, 0, 0] > 0.5 for epoch in range(12))

    source = draw(tmp_path / "p", "a/1.png", "b/1.png")
    assert not mirrored(configure(source))
    assert mirrored(configure(source, data={"mirror": True}))
    assert mirrored(as_stored_earlier(tmp_path, configure(source)))


@pytest.mark.parametrize("name", ["tokens", "ends", "labels", "marks", "summary.json"])
def test_a_damaged_token_cache_is_made_again(tmp_path, name):
    source = saved(tmp_path, "a.jsonl", [{"text": f"text {n}", "label": "ab"[n % 2]} for n in range(4)])
    first = data_of(source)
    wanted, file = whole(first.train), first.train.store.folder / name
    content = file.read_bytes()
    file.write_bytes(
        content.replace(b'"a"', b'"c"') if "json" in name else content[:8] + bytes(8) + content[16:]
    )
    torch.testing.assert_close(whole(data_of(source).train), wanted)
    assert file.read_bytes() == content


def test_damaged_reference_values_are_computed_again(tmp_path):
    def rows():
        return cached_rows(str(tmp_path), 4, lambda indices: indices + 0.5, "").tolist()

    assert rows() == [0.5, 1.5, 2.5, 3.5]
    (file,) = (cache.cache_dir("references") / cache.digest(str(tmp_path))).glob("*.npz")
    file.write_bytes(file.read_bytes().replace(np.float64(1.5).tobytes(), bytes(8)))
    assert rows() == [0.5, 1.5, 2.5, 3.5]


def test_a_separator_splits_labels_and_a_list_of_class_labels_has_its_names(tmp_path):
    import datasets

    source = saved(tmp_path, "a.csv", [{"text": "a", "label": label} for label in ("x; y", "x", "")])
    assert [each["label"] for each in read(source | {"label_separator": ";"})] == [["x", "y"], ["x"], []]
    words = datasets.Dataset.from_list([{"tokens": ["a", "b"], "ner_tags": [1, 0]}])
    words.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=["O", "B"]))).to_parquet(
        tmp_path / "a.pq"
    )
    assert read({"path": str(tmp_path / "a.pq")}) == [{"tokens": ["a", "b"], "tags": ["B", "O"]}]

import pytest

from mpt.data.readers import files
from mpt.data.readers import text as text_reader
from mpt.data.text import encoders
from mpt.errors import InputError
from mpt.tasks.labelled_texts import tokenize_texts
from mpt.tasks.prediction import Sampling, encode_inputs
from tests.support import tiny_hf
from tests.support.building import data_of, everything_of, whole
from tests.support.tiny_hf import write_records

pytest.importorskip("transformers")

CHAT = [
    {"role": "system", "content": "a dog"},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "the cat"},
    {"role": "user", "content": "far"},
    {"role": "assistant", "content": "café home"},
]
# Like the templates of reasoning models, it writes the last turn in a way that it writes no earlier one.
UNSTABLE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{{ '!' if loop.last }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    return {"hf": tiny_hf.save_gpt(tmp_path_factory.mktemp("gpt"))}


def counted_text(data):
    labels = whole(data.train)["labels"]
    return [data.pretrained.tokenizer.decode(row[row != -100]) for row in labels]


def test_batches_are_the_tokenizers_own_with_an_end_token(tmp_path, gpt):
    texts = tiny_hf.sentences(5)
    data = data_of(write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts]), model=gpt)
    expected = data.pretrained.tokenizer(
        [text + "<end>" for text in texts], padding=True, return_tensors="pt"
    )
    batch = whole(data.train)
    assert batch["input_ids"].equal(expected.input_ids) and batch["attention_mask"].equal(
        expected.attention_mask
    )
    assert batch["labels"].equal(expected.input_ids.masked_fill(expected.attention_mask == 0, -100))
    assert data.train.lengths.tolist() == expected.attention_mask.sum(1).tolist()


def test_text_tokenized_in_pieces_equals_text_tokenized_whole(tmp_path, gpt, monkeypatch):
    for module in (files, text_reader):
        monkeypatch.setattr(module, "CHUNK_CHARACTERS", 100)
    text = "\n\n  ".join(tiny_hf.sentences(60)) + "\n"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    data = data_of(tmp_path / "a.txt", model=gpt, data={"max_length": 10})
    labels = whole(data.train)["labels"]
    assert labels[labels >= 0].tolist() == data.pretrained.tokenizer.encode(text + "<end>")


def test_a_completion_counts_and_its_prompt_does_not(tmp_path, gpt):
    source = write_records(tmp_path / "a.jsonl", [{"prompt": "the café", "completion": " sat far"}])
    assert counted_text(data_of(source, model=gpt)) == [" sat far<end>"]


@pytest.mark.parametrize("template", [None, UNSTABLE])
def test_only_the_assistants_turns_count(tmp_path, gpt, template):
    source = write_records(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": CHAT[:2]}])
    data = data_of(source, model=gpt, data={"chat_template": template})
    assert counted_text(data) == ["the cat<end>café home<end>"]
    assert [note.code for note in data.notes] == ["records-unanswered"]


def test_an_answer_is_not_mistaken_for_part_of_its_header(tmp_path, gpt):
    chat = [CHAT[1], {"role": "assistant", "content": "a"}, *CHAT[3:]]
    source = write_records(tmp_path / "a.jsonl", [{"messages": chat}])
    assert counted_text(data_of(source, model=gpt, data={"chat_template": UNSTABLE})) == [
        "a<end>café home<end>"
    ]


def test_a_template_without_conversations_gets_a_warning(tmp_path, gpt):
    source = write_records(tmp_path / "a.jsonl", [{"text": "a cat"}])
    assert data_of(source, model=gpt, data={"chat_template": UNSTABLE}).notes[0].code == "idle-chat-template"


def test_id2label_numbers_the_classes(tmp_path):
    model = {
        "hf": tiny_hf.save_distilbert(tmp_path / "bert"),
        "args": {"id2label": {"0": "z", "1": "b", "2": "a"}},
    }
    source = write_records(tmp_path / "a.jsonl", [{"text": "cat", "label": label} for label in ("a", "z", 1)])
    data, built, _ = everything_of(source, model=model)
    assert whole(data.train)["labels"].tolist() == [2, 0, 1]
    assert built.module.config.id2label == {0: "z", 1: "b", 2: "a"}
    with pytest.raises(InputError, match="the labels are floats"):
        everything_of("tests.support.user_data:scored_tokens", model={"hf": model["hf"]})


def test_a_template_can_come_from_a_file_and_every_turn_can_count(tmp_path, gpt):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}", "utf-8-sig")
    keys = {"chat_template": str(tmp_path / "chat.jinja"), "train_on": "all"}
    data = data_of(write_records(tmp_path / "a.jsonl", [{"messages": CHAT[:3]}]), model=gpt, data=keys)
    assert counted_text(data) == ["[a dog][the cat][the cat]"]


def test_a_truncated_sample_for_a_classifier_keeps_its_markers(tmp_path):
    model = {"hf": tiny_hf.save_distilbert(tmp_path / "bert")}
    records = [{"text": "the cat sat on a mat", "label": "long"}, {"text": "dog", "label": "brief"}]
    data = data_of(write_records(tmp_path / "a.jsonl", records), model=model, data={"max_length": 4})
    batch = whole(data.train)
    texts = data.pretrained.tokenizer.batch_decode(batch["input_ids"])
    assert texts == ["[CLS] the cat [SEP]", "[CLS] dog [SEP] [PAD]"]
    assert (data.class_names, batch["labels"].tolist()) == (["brief", "long"], [1, 0])


def test_a_users_token_lists_are_padded(gpt):
    batch = whole(data_of("tests.support.user_data:token_lists", model=gpt).train)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 7], [8, 9, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"messages": [{"from": "human"}]}, {}, 'jsonl:1: message 1 needs a "role"'),
        (
            {"messages": CHAT},
            {"chat_template": "{{ raise_exception('no') }}"},
            "jsonl:1: the chat template refuses",
        ),
        ({"text": "a cat"}, {"max_length": 129}, "takes 128 at most"),
    ],
)
def test_what_the_model_cannot_take_is_refused(tmp_path, gpt, record, keys, message):
    with pytest.raises(InputError, match=message):
        data_of(write_records(tmp_path / "a.jsonl", [record]), model=gpt, data=keys)


@pytest.mark.parametrize(
    ("save", "record"),
    [
        (tiny_hf.save_gpt, lambda text: {"text": text}),
        (tiny_hf.save_gpt, lambda text: {"prompt": "the cat ", "completion": text}),
        (tiny_hf.save_gpt, lambda text: {"prompt": "a ", "chosen": text, "rejected": "far"}),
        (tiny_hf.save_distilbert, lambda text: {"text": text, "label": 1}),
        (tiny_hf.save_distilbert, lambda text: {"text": " " * 9_000 + text, "label": 1}),
        (tiny_hf.save_distilbert, lambda text: {"text": "a dog", "text_pair": text, "label": 1}),
    ],
)
def test_a_long_text_is_cut_before_it_is_tokenized_and_keeps_its_tokens(tmp_path, monkeypatch, save, record):
    (tmp_path / "model").mkdir()
    model, text = {"hf": save(tmp_path / "model")}, " ".join(tiny_hf.sentences(200) * 20)

    other = {"label": 0} if "label" in record("") else {}

    def batch(name):
        source = write_records(tmp_path / name, [record(text), record("the cat") | other])
        data = data_of(source, model=model, data={"max_length": 16})
        return data, {key: value.tolist() for key, value in whole(data.train).items()}

    monkeypatch.setattr(encoders, "END_CHARACTERS", len(text))
    data, expected = batch("whole.jsonl")
    monkeypatch.setattr(encoders, "END_CHARACTERS", 2_000)
    lengths, call = [], type(data.pretrained.tokenizer).__call__

    def spy(tokenizer, *sides, **keys):
        lengths.extend(len(each) for side in sides for each in side)
        return call(tokenizer, *sides, **keys)

    monkeypatch.setattr(type(data.pretrained.tokenizer), "__call__", spy)
    assert batch("cut.jsonl")[1] == expected
    for side in ("right", "left"):
        data.pretrained.tokenizer.truncation_side = side
        (row,), (cut,) = encode_inputs(data.task.encoder, [text], 16)
        assert (
            cut
            and row.tolist()
            == call(data.pretrained.tokenizer, text, truncation=True, max_length=16).input_ids
        )
    assert max(lengths) < len(text)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [10, 11])
def test_a_pair_is_cut_as_its_tokenizer_cuts_it(tmp_path, side, limit):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_hf.save_distilbert(tmp_path), truncation_side=side)
    words = " ".join(tiny_hf.sentences(20)).split()
    pairs = [(" ".join(words[:a]), " ".join(words[-b:])) for a in range(1, 14) for b in range(1, 14)]
    for pair, row in zip(pairs, tokenize_texts(tokenizer, pairs, limit), strict=True):
        own = tokenizer(*pair, truncation=True, max_length=limit, return_token_type_ids=True)
        assert row.tolist() == [own.input_ids, own.token_type_ids]


def test_a_long_prompt_is_cut_before_it_is_tokenized_and_keeps_its_answer(tmp_path, monkeypatch):
    source = write_records(tmp_path / "a.jsonl", [{"text": "the cat"}])
    data, built = everything_of(source, model={"hf": tiny_hf.save_gpt(tmp_path / "gpt")})[:2]
    records = [{"prompt": " ".join(tiny_hf.sentences(200) * 100)}]
    lengths, encode, answers = [], encoders.TokenizerEncoder.encode, []

    def spy(encoder, examples, *args, **keys):
        lengths.append(len(examples[0].text))
        return encode(encoder, examples, *args, **keys)

    monkeypatch.setattr(encoders.TokenizerEncoder, "encode", spy)
    for size in 10**9, 2_000:
        monkeypatch.setattr(encoders, "END_CHARACTERS", size)
        lengths.clear()
        answers += data.task.predict(built.module.eval(), records, Sampling(max_new_tokens=4))
    assert answers[0] == answers[1] and max(lengths) < len(records[0]["prompt"]) / 4

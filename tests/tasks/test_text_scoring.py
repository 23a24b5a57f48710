"""Pairs, regression, several labels and tags, against transformers, scikit-learn, SciPy and seqeval."""

import random

import pytest
import torch

from mpt.errors import InputError
from mpt.tasks.prediction import Sampling
from mpt.tasks.regression import correlations
from mpt.tasks.token_classification import entities, windows_of
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf
from tests.support.building import data_of, whole
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
metrics = pytest.importorskip("sklearn.metrics")
stats = pytest.importorskip("scipy.stats")
seqeval = pytest.importorskip("seqeval.metrics")

TEXTS, OTHERS = tiny_hf.sentences(40), tiny_hf.sentences(40, seed=1)
NAMES, TAGS = ["cat", "dog", "mat"], ["B-PET", "I-PET", "O"]


def save_bert(folder, kind="BertForMaskedLM", **settings):
    """The tokenizer gives token types, and splits "cats" in two."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", *tiny_hf.WORDS]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes, **settings)
    getattr(transformers, kind)(config).save_pretrained(folder)
    return str(folder)


def pairs(label_of):
    return [
        {"text": text, "text_pair": other, "label": label_of(text, other)}
        for text, other in zip(TEXTS, OTHERS, strict=True)
    ]


def pair_inputs(tokenizer, records):
    texts = ([record[name] for record in records] for name in ("text", "text_pair"))
    return tokenizer(*texts, padding=True, truncation=True, max_length=20, return_tensors="pt")


def follow_transformers(pool, folder, base, lora, records, batch_of, auto="SequenceClassification", **head):
    """Check a run's first losses. Return its metrics, and its export's logits and its own predictions."""
    auto = getattr(transformers, f"AutoModelFor{auto}")
    lora = lora and lora | {"targets": ["query", "value"]}
    job = fine_tunes.records_job(
        folder, {"hf": base, "lora": lora}, records[:24], records[24:], max_length=20
    )
    run = pool.train(job, folder / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    torch.manual_seed(0)
    model = auto.from_pretrained(base, **head).train()
    if lora:
        new = (
            ["classifier"] if "ForMaskedLM" not in model.config.architectures[0] else ["classifier", "pooler"]
        )
        settings = peft.LoraConfig(r=2, lora_alpha=8, target_modules=lora["targets"], modules_to_save=new)
        model = peft.get_peft_model(model, settings)
    expected = fine_tunes.plain_losses(model, lambda some: model(**batch_of(tokenizer, some)).loss, records)
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)

    out = fine_tunes.export(run, folder / "out", merge=bool(lora))
    output = auto.from_pretrained(out)(
        **batch_of(transformers.AutoTokenizer.from_pretrained(out), records[24:])
    )
    assert run.metrics["val_loss"] == pytest.approx(output.loss.item(), abs=1e-4)
    trained = load_trained(run.folder)
    return run.metrics, output.logits.detach(), trained.task.predict(trained.model, records[24:], Sampling())


def column(rows, name="prediction"):
    return [row[name] for row in rows]


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_pairs_of_texts(pool, tmp_path, lora):
    records = pairs(lambda text, other: NAMES[(len(text) + len(other)) % 3])

    def batch_of(tokenizer, some):
        return {
            **pair_inputs(tokenizer, some),
            "labels": torch.tensor([NAMES.index(r["label"]) for r in some]),
        }

    base = save_bert(tmp_path / "base")
    found, logits, rows = follow_transformers(pool, tmp_path, base, lora, records, batch_of, num_labels=3)
    assert column(rows) == [NAMES[index] for index in logits.argmax(1)]
    expected = metrics.f1_score(column(records[24:], "label"), column(rows), average="macro")
    assert found["val_macro_f1"] == pytest.approx(expected)


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_a_reranker_keeps_its_head(pool, tmp_path, lora):
    records = pairs(lambda text, other: int(len(text) > len(other)))

    def batch_of(tokenizer, some):
        return {**pair_inputs(tokenizer, some), "labels": torch.tensor([[float(r["label"])] for r in some])}

    base = save_bert(tmp_path / "base", "BertForSequenceClassification", num_labels=1)
    found, logits, rows = follow_transformers(
        pool, tmp_path, base, lora, records, batch_of, problem_type="multi_label_classification"
    )
    assert column(rows, "logit") == pytest.approx(logits[:, 0].tolist(), abs=1e-4)
    right = metrics.accuracy_score(column(records[24:], "label"), list(map(int, column(rows))))
    assert found["val_accuracy"] == pytest.approx(right)
    library = pytest.importorskip("sentence_transformers")
    reranker = library.CrossEncoder(str(tmp_path / "out"), device="cpu", max_length=20)
    chances = reranker.predict([(record["text"], record["text_pair"]) for record in records[24:]])
    assert chances.tolist() == pytest.approx(logits[:, 0].sigmoid().tolist(), abs=1e-4)


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_regression(pool, tmp_path, lora):
    records = pairs(lambda text, other: len(text.split()) / 4 - 1)
    records[0]["label"] = 2  # the first label alone would be a class

    def batch_of(tokenizer, some):
        return {**pair_inputs(tokenizer, some), "labels": torch.tensor(column(some, "label"))}

    base = save_bert(tmp_path / "base")
    found, logits, rows = follow_transformers(pool, tmp_path, base, lora, records, batch_of, num_labels=1)
    true, predicted = column(records[24:], "label"), column(rows)
    assert predicted == pytest.approx(logits[:, 0].tolist(), abs=1e-4)
    assert found["val_mae"] == pytest.approx(metrics.mean_absolute_error(true, predicted), abs=1e-4)
    assert found["val_pearson"] == pytest.approx(stats.pearsonr(true, predicted)[0], abs=1e-4)
    assert found["val_spearman"] == pytest.approx(stats.spearmanr(true, predicted)[0], abs=1e-4)


def test_spearman_shares_the_ranks_of_ties():
    sides = torch.randint(4, (2, 50), generator=torch.Generator().manual_seed(0)).double()
    assert correlations(*sides)["spearman"] == pytest.approx(stats.spearmanr(*sides)[0])


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_several_labels(pool, tmp_path, lora):
    records = pairs(lambda text, other: [name for name in reversed(NAMES) if name in text])

    def flags(lists):
        return torch.tensor([[float(name in labels) for name in NAMES] for labels in lists])

    def batch_of(tokenizer, some):
        return {**pair_inputs(tokenizer, some), "labels": flags(column(some, "label"))}

    base = save_bert(tmp_path / "base")
    found, logits, rows = follow_transformers(pool, tmp_path, base, lora, records, batch_of, num_labels=3)
    true, predicted = flags(column(records[24:], "label")), flags(column(rows))
    assert predicted.any() and predicted.equal((logits > 0).float())
    assert found["val_accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    for mean in ("micro", "macro"):
        expected = metrics.f1_score(true, predicted, average=mean, zero_division=0)
        assert found[f"val_{mean}_f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[0, 1, 1], [1, 0, 0]], [[0, 1, 1], [1, 0, 0]]),
        ([[0.0, 1.0], [1.0, 1.0]], [[0, 1], [1, 1]]),
        ([[0, 1], [1], []], [[1, 1], [0, 1], [0, 0]]),
        ([[0, 2], [1, 2]], [[1, 0, 1], [0, 1, 1]]),
    ],
)
def test_a_list_of_numbers_holds_flags_or_classes(tmp_path, bert, labels, expected):
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=False)]
    data = data_of(write_records(tmp_path / "a.jsonl", records), model={"hf": bert})
    assert whole(data.train)["labels"].tolist() == expected


def tagged(text):
    words = text.replace("cat", "cats").split()
    pets = [word in ("cats", "dog", "the", "a") for word in words]
    tags = [TAGS[before] if pet else "O" for before, pet in zip([False, *pets], pets, strict=False)]
    return {"tokens": words, "tags": tags}


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_tags(pool, tmp_path, lora):
    records = [tagged(text) for text in TEXTS]

    def batch_of(tokenizer, some):
        batch = tokenizer(column(some, "tokens"), is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for row, record in enumerate(some):
            for word, tag in enumerate(record["tags"]):
                labels[row, batch.word_to_tokens(row, word).start] = TAGS.index(tag)
        return {**batch, "labels": labels}

    base = save_bert(tmp_path / "base")
    found, logits, rows = follow_transformers(
        pool, tmp_path, base, lora, records, batch_of, "TokenClassification", num_labels=3
    )
    counted = batch_of(transformers.AutoTokenizer.from_pretrained(base), records[24:])["labels"] != -100
    true, predicted = column(records[24:], "tags"), column(rows)
    assert [tag for row in predicted for tag in row] == [TAGS[index] for index in logits[counted].argmax(1)]
    assert lora or 0 < found["val_f1"] < 1
    for name in ("f1", "precision", "recall", "accuracy"):
        assert found[f"val_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(true, predicted))

    trained = load_trained(tmp_path / "run")
    parts = [["dog", "ran", "far"] * 6, ["the", "mat"]]  # the first fills a window
    texts = [{"tokens": words} for words in (parts[0] + parts[1], *parts)]
    long, first, second = column(trained.task.predict(trained.model, texts, Sampling()))
    assert long == first + second


def test_entities_are_seqevals():
    draw, tags = random.Random(0), ["O", "O", *(f"{a}-{b}" for a in "BIES" for b in ("PER", "X-Y"))]
    for _ in range(500):
        row = draw.choices(tags, k=draw.randint(1, 8))
        theirs = seqeval.sequence_labeling.get_entities(row)
        assert [(kind, start, end - 1) for kind, start, end in entities(row)] == theirs


def test_a_byte_level_tokenizer_gives_split_words_the_tokens_of_training(tmp_path, gpt):
    records = [tagged(text) for text in TEXTS[:8]]
    data = data_of(write_records(tmp_path / "a.jsonl", records), model={"hf": gpt})
    data.pretrained.tokenizer.save_pretrained(tmp_path / "saved")
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), ["Zoë", "sat", "?!"]
    [[window]] = windows_of(data.pretrained.tokenizer, [words], 64)
    theirs = tokenizer(words, is_split_into_words=True)
    assert window.row[0].tolist() == theirs["input_ids"]
    assert (window.words >= 0).nonzero()[0].tolist() == [theirs.word_to_tokens(at).start for at in range(3)]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [{"text": "a", "label": 0.5}, {"text": "a", "label": "high"}],
            "a.jsonl:2: the label must be a number",
        ),
        ([{"text": "a", "label": "x"}, {"text": "a", "label": ["x", "y"]}], "a.jsonl:2: .*list of labels"),
        ([tagged("a cat"), {"tokens": ["a", "dog"], "tags": ["O"]}], "a.jsonl:2: .*2 words.* 1 tag"),
        ([{"text": "a", "label": []}], "no record has any label"),
        ([{"text": "a cat"}], "masked language modelling, train it from a target"),
    ],
)
def test_records_that_do_not_suit_are_refused(tmp_path, bert, records, message):
    with pytest.raises(InputError, match=message):
        data_of(write_records(tmp_path / "a.jsonl", records), model={"hf": bert})

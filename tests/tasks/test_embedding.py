import functools
import math
import random

import pytest
import torch

from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.models.pooling import FLAGS, Pooling
from mpt.tasks.build import build_data
from mpt.tasks.prediction import Sampling
from mpt.tasks.ranking import Candidates, retrieval_metrics
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf
from tests.support.building import as_stored_earlier, configure, data_of, everything_of, whole
from tests.support.tiny_hf import write_records

st = pytest.importorskip("sentence_transformers")
peft = pytest.importorskip("peft")

from sentence_transformers.sentence_transformer import evaluation, losses, modules  # noqa: E402

COLUMNS = ("anchor", "positive", "negative")
RECORDS = [
    dict(zip(COLUMNS, texts, strict=True))
    for texts in zip(*(tiny_hf.sentences(140, seed) for seed in range(3)), strict=True)
]


def save_encoder(folder, bert, mode, *more):
    parts = [modules.Transformer(bert, max_seq_length=12), modules.Pooling(16, mode), *more]
    st.SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def their_losses(model, records, **options):
    loss = losses.MultipleNegativesRankingLoss(model.train())

    def loss_of(some):
        return loss([model.preprocess([record[name] for record in some]) for name in some[0]], None)

    return fine_tunes.plain_losses(model, loss_of, records, **options)


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_two_unequal_workers_follow_sentence_transformers_which_loads_the_export(pool, tmp_path, bert, lora):
    base = save_encoder(tmp_path / "base", bert, "mean", modules.Normalize())
    lora = lora and lora | {"targets": ["q_lin", "v_lin"]}
    held_out = RECORDS[24:40]
    job = fine_tunes.records_job(tmp_path, {"hf": base, "lora": lora}, RECORDS[:24], held_out)
    run = pool.train(job, tmp_path / "run")
    model = st.SentenceTransformer(base, device="cpu")
    if lora:
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, target_modules=lora["targets"]))
    assert run.series("loss") == pytest.approx(their_losses(model, RECORDS), abs=1e-4)

    exported = st.SentenceTransformer(fine_tunes.export(run, tmp_path / "out"), device="cpu")
    trained = load_trained(run.folder)
    rows = trained.task.predict(trained.model, [{"text": r["anchor"]} for r in held_out], Sampling())
    vectors = exported.encode([record["anchor"] for record in held_out], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([row["prediction"] for row in rows]), vectors)
    corpus = {record[name]: record[name] for record in held_out for name in COLUMNS[1:]}
    queries = {str(index): record["anchor"] for index, record in enumerate(held_out)}
    relevant = {str(index): {record["positive"]} for index, record in enumerate(held_out)}
    theirs = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[32])(exported)
    assert run.metrics["val_mrr"] == pytest.approx(theirs["cosine_mrr@32"])
    assert run.metrics["val_recall_at_1"] == pytest.approx(theirs["cosine_recall@1"])


@pytest.mark.parametrize("mode", FLAGS)
def test_each_pooling_is_read_applied_and_saved_as_in_sentence_transformers(tmp_path, bert, mode):
    folder = save_encoder(tmp_path, bert, mode)
    pooling = Pooling.read(Pretrained.find(folder, None, False))
    states, mask = torch.randn(2, 4, 16), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    pooling.save_pretrained(folder)
    theirs = st.SentenceTransformer(folder, device="cpu")[1](
        {"token_embeddings": states, "attention_mask": mask}
    )
    assert pooling.mode == mode
    torch.testing.assert_close(pooling(states, mask), theirs["sentence_embedding"])


def test_a_repeated_positive_is_no_rival_and_a_tie_is_a_miss():
    anchors = torch.tensor([[1.0, 0], [1, 0.1], [1, 1]])
    positives = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    assert retrieval_metrics(Candidates([anchors, positives])) == pytest.approx(
        {"recall_at_1": 2 / 3, "mrr": (2 + 1 / 3) / 3}
    )


def plain_ranking(model, records):
    """Each anchor's similarities to each of its positives, to its negatives, and to the distinct ones."""

    def texts(record, *roles):
        found = [value for key, value in record.items() if key.startswith(roles)]
        return [text for value in found for text in ([value] if isinstance(value, str) else value)]

    every = list({text for record in records for text in texts(record, "")})
    vectors = torch.nn.functional.normalize(model(model.preprocess(every))["sentence_embedding"])
    vectors = dict(zip(every, vectors, strict=True))
    for record in records:
        [anchor] = texts(record, "anchor", "query")
        wanted = [t for r in records if texts(r, "anchor", "query") == [anchor] for t in texts(r, "pos")]
        rivals = [t for r in records for t in texts(r, "pos", "neg") if t not in (anchor, *wanted)]
        yield [
            [vectors[anchor] @ vectors[t] for t in some]
            for some in (texts(record, "pos"), rivals, set(rivals))
        ]


def assert_follows_the_plain_ranking(pool, tmp_path, bert, records):
    base = save_encoder(tmp_path / "base", bert, "mean")
    job = fine_tunes.records_job(tmp_path, {"hf": base}, records[:24], records[24:])
    run, model = pool.train(job, tmp_path / "run"), st.SentenceTransformer(base, device="cpu")

    def loss_of(some):
        return sum(
            -(20 * torch.stack([own, *rivals])).log_softmax(0)[0] / len(owns) / len(some)
            for owns, rivals, _ in plain_ranking(model, some)
            for own in owns
        )

    assert run.series("loss") == pytest.approx(fine_tunes.plain_losses(model, loss_of, records), abs=1e-4)
    exported = st.SentenceTransformer(fine_tunes.export(run, tmp_path / "out"), device="cpu")
    ranks = [
        1 + sum(bool(rival >= max(owns)) for rival in distinct)
        for owns, _, distinct in plain_ranking(exported, records[24:])
    ]
    assert run.metrics["val_mrr"] == pytest.approx(sum(1 / rank for rank in ranks) / len(ranks))


SHORT = list(dict.fromkeys(" ".join(text.split()[:5]) for text in tiny_hf.sentences(300, 7)))
SPANS = [("pos", (1, 2)), ("neg", (0, 3))]


def test_copies_of_an_anchor_or_of_its_positives_are_not_its_negatives(pool, tmp_path, bert):
    draw = random.Random(0)
    records = [
        dict(zip(COLUMNS, draw.sample(SHORT[:9], draw.choice([2, 3])), strict=False)) for _ in range(36)
    ]
    assert_follows_the_plain_ranking(pool, tmp_path, bert, records)


def test_every_positive_and_every_hard_negative_is_learnt(pool, tmp_path, bert):
    draw, texts = random.Random(0), iter(SHORT)
    records = [
        {"query": next(texts)}
        | {role: [next(texts) for _ in range(draw.randint(*span))] for role, span in SPANS}
        for _ in range(30)
    ]
    assert_follows_the_plain_ranking(pool, tmp_path, bert, records)


def test_pairs_with_a_score_follow_sentence_transformers(pool, tmp_path, bert):
    base, names = save_encoder(tmp_path / "base", bert, "mean"), ("sentence1", "sentence2", "score")
    records = [dict(zip(names, (SHORT[at], SHORT[-at - 1], at % 5 / 2), strict=True)) for at in range(40)]
    job = fine_tunes.records_job(tmp_path, {"hf": base, "task": "embedding"}, records[:24], records[24:])
    run, model = pool.train(job, tmp_path / "run"), st.SentenceTransformer(base, device="cpu")

    def columns(some):
        return [[record[name] for record in some] for name in names]

    def loss_of(some):
        *texts, scores = columns(some)
        return losses.CoSENTLoss(model)(list(map(model.preprocess, texts)), torch.tensor(scores))

    assert run.series("loss") == pytest.approx(fine_tunes.plain_losses(model, loss_of, records), abs=1e-4)
    theirs = evaluation.EmbeddingSimilarityEvaluator(*columns(records[24:]))(model)
    assert run.metrics["val_spearman"] == pytest.approx(theirs["spearman_cosine"], abs=1e-4)


def test_without_mask_duplicates_a_copy_is_a_negative(tmp_path, bert):
    source = write_records(tmp_path / "a.jsonl", [{"anchor": text, "positive": "cat"} for text in SHORT[:3]])
    for mask, expected in (True, 0), (False, math.log(3)):
        data, built, objective = everything_of(source, model={"hf": bert})
        config = data.task.config
        train = config.train.model_copy(update={"mask_duplicates": mask})
        data.task.config = config.model_copy(update={"train": train})
        assert objective.train(built.module, whole(data.train), 3).loss.item() == pytest.approx(
            expected, abs=1e-5
        )


def test_what_the_task_guesses_or_cannot_take_is_said(tmp_path, bert):
    source = write_records(tmp_path / "a.jsonl", RECORDS[:2])
    assert "pooling" in [note.code for note in data_of(source, model={"hf": bert}).notes]
    with pytest.raises(InputError, match="has a Dense module"):
        data_of(source, model={"hf": save_encoder(tmp_path / "dense", bert, "cls", modules.Dense(16, 4))})


@pytest.mark.long
def test_minilm_follows_sentence_transformers_for_20_steps(pool, tmp_path):
    name, no_dropout = "sentence-transformers/all-MiniLM-L6-v2", {"hidden_dropout_prob": 0}
    no_dropout["attention_probs_dropout_prob"] = 0
    try:
        Pretrained.find(name, None, False)
    except InputError as error:
        pytest.skip(str(error))
    pairs = [{"anchor": record["anchor"], "positive": record["positive"]} for record in RECORDS]
    job = fine_tunes.records_job(tmp_path, {"hf": name, "args": no_dropout}, pairs[:120], pairs[120:])
    job["train"]["steps"], job["optimizer"]["lr"] = 20, 2e-5
    run = pool.train(job, tmp_path / "run")
    model = st.SentenceTransformer(name, device="cpu", config_kwargs=no_dropout)
    expected = their_losses(model, pairs, steps=20, lr=2e-5)
    print("largest gap:", max(abs(a - b) for a, b in zip(run.series("loss"), expected, strict=True)))
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)


def save_prompted(folder, bert, mode="mean", include_prompt=True, **options):
    parts = [modules.Transformer(bert), modules.Pooling(16, mode, include_prompt=include_prompt)]
    prompts = {"query": "find the tide: ", "document": "a sea: "}
    model = st.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="query", **options)
    model.save(str(folder), create_model_card=False)
    return str(folder)


def predicted(task, model, texts):
    with torch.no_grad():
        rows = task.predict(model.eval(), [{"text": text} for text in texts], Sampling())
    return torch.tensor([row["prediction"] for row in rows])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_default_prompt_is_trained_with_and_exported(pool, tmp_path, bert, include_prompt):
    base = save_prompted(tmp_path / "base", bert, include_prompt=include_prompt, truncate_dim=10)
    held_out = RECORDS[24:40]
    run = pool.train(fine_tunes.records_job(tmp_path, {"hf": base}, RECORDS[:24], held_out), tmp_path / "run")
    model = st.SentenceTransformer(base, device="cpu")
    model.preprocess = functools.partial(model.preprocess, prompt="find the tide: ")
    assert run.series("loss") == pytest.approx(their_losses(model, RECORDS), abs=1e-4)

    exported = st.SentenceTransformer(fine_tunes.export(run, tmp_path / "out"), device="cpu")
    assert (exported.default_prompt_name, exported[1].include_prompt) == ("query", include_prompt)
    trained, texts = load_trained(run.folder), [record["anchor"] for record in held_out]
    vectors = exported.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(predicted(trained.task, trained.model, texts), vectors)
    corpus = list({record[name]: None for record in held_out for name in COLUMNS[1:]})
    nearest = exported.similarity(vectors, exported.encode(corpus)).argmax(1)
    hits = [corpus[at] == record["positive"] for at, record in zip(nearest, held_out, strict=True)]
    assert run.metrics["val_recall_at_1"] == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("mode", FLAGS)
def test_each_pooling_leaves_out_the_prompt_as_in_sentence_transformers(tmp_path, bert, mode):
    base, texts = save_prompted(tmp_path / "base", bert, mode, include_prompt=False), ["the cat", "a dog sat"]
    data, built, _ = everything_of(write_records(tmp_path / "a.jsonl", RECORDS[:4]), model={"hf": base})
    theirs = st.SentenceTransformer(base, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(predicted(data.task, built.module, texts), theirs)


def test_a_text_keeps_its_own_prompt_and_a_stored_run_gets_none(tmp_path, bert):
    base = save_prompted(tmp_path / "base", bert)
    theirs, file = (
        st.SentenceTransformer(base, device="cpu"),
        write_records(tmp_path / "a.jsonl", RECORDS[:4]),
    )
    data, built, _ = everything_of(file, model={"hf": base})
    for name, prompt in theirs.prompts.items():
        wanted = theirs.encode(["the cat"], prompt_name=name, convert_to_tensor=True)
        torch.testing.assert_close(predicted(data.task, built.module, [f"{prompt}the cat"]), wanted)
    task = build_data(as_stored_earlier(tmp_path, configure(file, model={"hf": base}))).task
    wanted = theirs.encode(["the cat"], prompt="", convert_to_tensor=True)
    torch.testing.assert_close(predicted(task, built.module, ["the cat"]), wanted)
    assert task.pooling.encoding["default_prompt_name"] is None

import pytest
import torch

from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.models.pooling import FLAGS, Pooling
from mpt.tasks.embedding import retrieval_metrics
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf
from tests.support.building import data_of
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
    assert retrieval_metrics(anchors, positives) == pytest.approx(
        {"recall_at_1": 2 / 3, "mrr": (2 + 1 / 3) / 3}
    )


def test_what_the_task_guesses_or_cannot_take_is_said(tmp_path, bert):
    source = write_records(tmp_path / "a.jsonl", RECORDS[:2])
    assert "pooling" in [note.code for note in data_of(source, model={"hf": bert}).notes]
    with pytest.raises(InputError, match="has a Dense module"):
        data_of(source, model={"hf": save_encoder(tmp_path / "dense", bert, "cls", modules.Dense(16, 4))})
    mixed = write_records(tmp_path / "b.jsonl", [{"anchor": "a", "positive": "cat"}, RECORDS[0]])
    with pytest.raises(InputError, match=r'b\.jsonl:2: either every record has a "negative"'):
        data_of(mixed, model={"hf": bert})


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

import pytest
import torch

from mpt.errors import InputError
from mpt.tasks.prediction import Sampling
from mpt.tasks.trained import load_trained
from tests.support import fine_tunes, tiny_hf
from tests.support.building import data_of, everything_of, whole
from tests.support.sharded import needs_fsdp
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

RECORDS = [{"prompt": text, "completion": " ".join(text.split()[::2])} for text in tiny_hf.sentences(31)]
TRAIN, HELD_OUT = RECORDS[:24], RECORDS[24:]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in tiny_hf.WORDS)]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(pieces), dropout_rate=0, decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def batch_of(folder, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = [tokenizer(record["prompt"], text_target=record["completion"]) for record in records]
    return transformers.DataCollatorForSeq2Seq(tokenizer)(samples)


@fine_tunes.IN_FULL_AND_WITH_LORA
def test_two_unequal_workers_follow_transformers_and_the_export_agrees(pool, tmp_path, t5, lora):
    run = pool.train(
        fine_tunes.records_job(tmp_path, {"hf": t5, "lora": lora}, TRAIN, HELD_OUT), tmp_path / "run"
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=8))
    expected = fine_tunes.plain_losses(model, lambda some: model(**batch_of(t5, some)).loss, TRAIN)
    assert run.series("loss") == pytest.approx(expected, abs=1e-4)

    out = fine_tunes.export(run, tmp_path / "out")
    exported, batch = transformers.AutoModelForSeq2SeqLM.from_pretrained(out), batch_of(out, HELD_OUT)
    assert exported(**batch).loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)
    written = exported.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=5)
    trained = load_trained(run.folder)
    predictions = trained.task.predict(trained.model, HELD_OUT, Sampling(max_new_tokens=5))
    texts = trained.tokenizer.batch_decode(written, skip_special_tokens=True)
    assert [row["prediction"] for row in predictions] == texts


def test_an_exact_match_is_what_greedy_decoding_writes(tmp_path, t5):
    records = [{"prompt": "cat", "completion": "a dog"}] * 3 + [{"prompt": "cat", "completion": "a mat far"}]
    data, built, objective = everything_of(write_records(tmp_path / "a.jsonl", records), model={"hf": t5})
    batch, optimizer = whole(data.train), torch.optim.Adam(built.module.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        objective.train(built.module, batch, 4).loss.backward()
        optimizer.step()
    assert data.task.predict(built.module, records[:1], Sampling()) == [{"prediction": "a dog"}]
    sums = objective.evaluate(built.module, batch, 4).sums
    assert objective.metrics({"loss": 0.0}, sums)["val_exact_match"] == 0.75


def test_what_is_cut_or_cannot_be_written_is_reported(tmp_path, t5):
    records = [{"prompt": "the cat sat on a mat", "completion": "cat"}, {"prompt": "dog", "completion": "{"}]
    data = data_of(write_records(tmp_path / "a.jsonl", records), model={"hf": t5}, data={"max_length": 4})
    assert data.pretrained.tokenizer.decode(whole(data.train)["input_ids"][0]) == "the cat sat</s>"
    assert {"records-truncated", "records-unwritable"} <= {note.code for note in data.notes}


def test_plain_texts_are_refused_with_the_records_that_the_model_takes(tmp_path, t5):
    with pytest.raises(InputError, match="seq2seq: records of prompt and completion"):
        data_of(write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model={"hf": t5})


@needs_fsdp
@fine_tunes.IN_FULL_AND_WITH_LORA
def test_full_sharding_takes_blocks_that_hold_blocks_of_their_own(pool, tmp_path, t5, lora):
    job = fine_tunes.records_job(tmp_path, {"hf": t5, "lora": lora}, TRAIN, HELD_OUT)
    plain = pool.train(job, tmp_path / "whole")
    job["distributed"] = job["distributed"] | {"sharding": "full"}
    sharded = pool.train(job, tmp_path / "sharded")
    assert sharded.series("loss") == pytest.approx(plain.series("loss"), abs=1e-5)
    assert sharded.metrics == pytest.approx(plain.metrics, rel=1e-4)

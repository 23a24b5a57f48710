"""Families whose heads, layers or files differ from the usual ones give exports that load and agree."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mpt.errors import InputError
from mpt.tasks.build import build_data, build_model
from tests.inference.conftest import ONE_WORKER, mpt  # noqa: F401
from tests.support import families, fine_tunes
from tests.support.building import as_stored_earlier, configure
from tests.support.tiny_hf import write_records
from tests.support.tiny_lms import tiny_lm

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TEXTS = ["a short one", "a rather longer text than that", "mid length"]
LABELLED = [{"text": text, "label": label} for text, label in zip(TEXTS, "abc", strict=True)]
PLAIN = [{"text": text} for text in TEXTS]
ENCODERS = {
    "roberta": families.SIZES | {"pad_token_id": families.PAD},
    "xlnet": {"vocab_size": families.WORDS, "d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32}
    | {"pad_token_id": families.PAD, "initializer_range": 0.3},
}


def base_of(family, folder):
    if family not in ENCODERS:
        return families.save_family(family, folder)
    families.save_family("bert", folder)
    if family == "xlnet":  # its last token has a type of its own
        from tokenizers.processors import TemplateProcessing

        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
        )
        marks = [("<eos>", families.EOS)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <eos>:2", special_tokens=marks)
        tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(family, **ENCODERS[family])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def train(pool, folder, model, records, steps=2, **data):
    job = fine_tunes.records_job(folder.parent, model, records, records, **data)
    settings = {"steps": steps, "batch_size": len(records), "eval_at_start": True}
    return pool.train(job | {"train": settings, "distributed": ONE_WORKER, "log": {"answers": 0}}, folder)


def started(folder, model, records):
    config = configure(write_records(folder / "a.jsonl", records), model=model)
    data = build_data(config)
    return build_model(config, data), data


@pytest.mark.parametrize(
    ("family", "lora"), [("roberta", {"rank": 2}), ("qwen3.5", {"rank": 2}), ("xlnet", None)]
)
def test_a_classifiers_own_example_gives_the_runs_loss(pool, tmp_path, monkeypatch, mpt, family, lora):  # noqa: F811
    model = {"hf": base_of(family, tmp_path / "base"), "lora": lora}
    run = train(pool, tmp_path / "run", model, LABELLED, max_length=20)
    mpt("export", run.folder, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    exec((tmp_path / "out" / "example.py").read_text(), loaded := {})
    model, tokenizer = loaded["model"].eval(), loaded["tokenizer"]
    for batches in [TEXTS], [[text] for text in TEXTS]:
        inputs = (tokenizer(each, padding=True, truncation=True, return_tensors="pt") for each in batches)
        logits = torch.cat([model(**each).logits for each in inputs])
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(3))
        assert loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-4)


def test_an_xlnet_run_of_an_earlier_release_is_still_padded_on_the_right(pool, tmp_path):
    model = {"hf": base_of("xlnet", tmp_path / "base")}
    config = as_stored_earlier(
        tmp_path, configure(write_records(tmp_path / "a.jsonl", LABELLED), model=model)
    )
    run = train(pool, tmp_path / "run", model, LABELLED, reading=config.data.reading.model_dump())
    out = fine_tunes.export(run, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.padding_side == "right"
    inputs = tokenizer(TEXTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    loss = exported(**inputs, labels=torch.arange(3)).loss
    assert loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-4)


@pytest.mark.parametrize("family", ["phimoe", "mamba"])
def test_the_default_adapter_goes_only_where_it_trains(tmp_path, family):
    base = families.save_family("llama", tmp_path / "base")
    tiny_lm(family, vocab_size=families.WORDS).save_pretrained(base)
    built, data = started(tmp_path, {"hf": base, "lora": {"rank": 2}}, PLAIN)
    built.module(**data.train.fetch(np.arange(3), 0)).loss.backward()
    assert all(weight.grad is not None for weight in built.module.parameters() if weight.requires_grad)


def test_init_from_takes_an_export_whose_tensors_have_their_published_names(tmp_path):
    base = families.save_family("qwen3-moe", tmp_path / "base")
    trained = transformers.AutoModelForCausalLM.from_pretrained(base)
    for weight in trained.parameters():
        weight.data += torch.randn_like(weight)
    trained.save_pretrained(tmp_path / "out")
    built, _ = started(tmp_path, {"hf": base, "init_from": str(tmp_path / "out/model.safetensors")}, PLAIN)
    torch.testing.assert_close(built.module.state_dict(), trained.state_dict(), atol=0, rtol=0)
    assert not built.notes


def test_an_exported_adapter_passes_on_its_quantization(pool, tmp_path):
    base = families.save_family("llama", tmp_path / "base")
    run = train(pool, tmp_path / "run", {"hf": base, "lora": {"rank": 2}, "quantize": "nf4"}, PLAIN)
    adapter = fine_tunes.export(run, tmp_path / "adapter")
    for model in {"hf": base, "init_from": adapter}, {"hf": adapter}:
        assert started(tmp_path, model, PLAIN)[0].origin["quantize"] == "nf4"


def test_mbart_generates_from_the_token_that_it_trains_from(tmp_path):
    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", *"abc")]
    tokenizer = transformers.MBartTokenizer(vocab=pieces, src_lang="en_XX", tgt_lang="de_DE")
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {key: size for key, size in families.FAMILIES["bart"][1].items() if "token" not in key}
    config = transformers.MBartConfig(**sizes)
    transformers.MBartForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    built, _ = started(tmp_path, {"hf": str(tmp_path / "base")}, [{"prompt": "a", "completion": "b"}])
    first = built.module.generate(torch.tensor([[5, 2]]), max_new_tokens=1)[0, 0]
    assert tokenizer.convert_ids_to_tokens(int(first)) == "de_DE"


def test_a_reranker_keeps_its_prompt_and_its_activation(pool, tmp_path, mpt):  # noqa: F811
    library = pytest.importorskip("sentence_transformers")
    settings = {"activation_fn": torch.nn.Identity(), "prompts": {"q": "query: "}, "default_prompt_name": "q"}
    base = library.CrossEncoder(base_of("bert", tmp_path / "bert"), num_labels=1, **settings)
    base.save(str(tmp_path / "base"))
    pairs, labels = [(text, text[::-1]) for text in TEXTS], np.array([0.5, 1.5, 2.5])
    records = [{"text": a, "text_pair": b, "label": y} for (a, b), y in zip(pairs, labels, strict=True)]
    run = train(pool, tmp_path / "run", {"hf": str(tmp_path / "base")}, records)
    initial = run.events("validated")[0]["metrics"]["val_loss"]
    assert initial == pytest.approx(((base.predict(pairs) - labels) ** 2).mean(), abs=1e-4)
    predicted = [row["prediction"] for row in mpt.rows("predict", run.folder, tmp_path / "val.jsonl")]
    exported = library.CrossEncoder(fine_tunes.export(run, tmp_path / "out"))
    assert predicted == pytest.approx(exported.predict(pairs).tolist(), abs=1e-4)


def test_an_adapter_from_sentence_transformers_brings_its_pooling(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(
        base_of("bert", tmp_path / "base"), prompts={"q": "query: "}, default_prompt_name="q"
    )
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(str(tmp_path / "adapter"))
    pairs = [{"anchor": text, "positive": text[::-1]} for text in TEXTS]
    built, data = started(tmp_path, {"hf": str(tmp_path / "adapter")}, pairs)
    vectors = [each["prediction"] for each in data.task.predict(built.module.eval(), PLAIN, None)]
    np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-4)

    file = tmp_path / "adapter" / "sentence_bert_config.json"
    file.write_text(json.dumps({"modality_config": {"message": {}}}))
    with pytest.raises(InputError, match="through a chat template"):
        started(tmp_path, {"hf": str(tmp_path / "adapter")}, pairs)


def test_an_adapter_that_names_a_head_and_its_parts_trains_the_head_and_loads(pool, tmp_path):
    base = base_of("roberta", tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "start")
    file = tmp_path / "start" / "adapter_config.json"
    parts = ["classifier.dense", "classifier.out_proj", "classifier"]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": parts}))
    run = train(pool, tmp_path / "run", {"hf": base, "init_from": str(file.parent)}, LABELLED)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = peft.PeftModel.from_pretrained(model, fine_tunes.export(run, tmp_path / "out")).eval()
    batch = transformers.AutoTokenizer.from_pretrained(base)(TEXTS, padding=True, return_tensors="pt")
    assert all(weight.any() for name, weight in run.weights().items() if "classifier" in name)
    loss = model(**batch, labels=torch.arange(3)).loss
    assert loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-4)


def test_a_file_with_rows_for_new_tokens_keeps_them_or_is_refused(tmp_path):
    base = families.save_family("llama", tmp_path / "base")
    model = {"hf": base, "new_tokens": [f"<{number}>" for number in range(7)]}
    weights = {k: v + 1 for k, v in started(tmp_path, model, PLAIN)[0].module.state_dict().items()}
    save_file(weights, file := str(tmp_path / "w.safetensors"))
    built, _ = started(tmp_path, model | {"init_from": file}, PLAIN)
    torch.testing.assert_close(built.module.state_dict(), weights, atol=0, rtol=0)
    with pytest.raises(InputError, match="List the added ones"):
        started(tmp_path, {"hf": base, "init_from": file}, PLAIN)


def test_an_adapter_that_trained_rows_of_the_head_starts_a_classifier(pool, tmp_path):
    base = families.save_family("llama", tmp_path / "base")
    model = {"hf": base, "lora": {"rank": 2}, "new_tokens": ["short"]}
    run = train(pool, tmp_path / "run", model, PLAIN)
    built, _ = started(tmp_path, {"hf": base, "init_from": str(run.folder)}, LABELLED)
    ((name, rows),) = ((n, w) for n, w in built.module.named_parameters() if "tokens_delta" in n)
    assert torch.equal(rows, run.weights()[name])

"""Each task's model card says what was trained, gives nothing away, and has a snippet that runs."""

import ast
import re

import numpy as np
import pytest
import torch

from mpt.tasks.table import TASKS
from tests.support import lora_models
from tests.support.building import everything_of, whole
from tests.support.families import save_family
from tests.support.oracle import toy
from tests.support.tiny_hf import save_distilbert, save_gpt, sentences, write_records
from tests.support.tiny_vlms import save_vlm
from tests.tasks.test_text_scoring import save_bert
from tests.tasks.test_vision_language import PICTURE, turn

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
Image = pytest.importorskip("PIL.Image")

TEXTS = [f"{text[:20]} zebra" for text in sentences(4, seed=3)]
NAMES = ("ant", "bee", "cow", "ant")
SECRET = "hf_" + "s3cr3t" * 6


def save_vit(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def chat(text, name):
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": name}]}


def tagged(text, name):
    return {"tokens": text.split(), "tags": ["O"] * (len(text.split()) - 1) + [f"B-{name}"]}


def pictured(text, name):
    turns = [turn("user", PICTURE, "What is this?"), turn("assistant", "zebra")]
    return {"messages": turns, "images": ["image.png"]}


# Each task's base, its record, and the record that the snippet's own input stands for.
CASES = {
    "causal-lm": (save_gpt, chat, {"prompt": "Hello!"}),
    "dpo": (save_gpt, lambda t, n: {"prompt": t, "chosen": n, "rejected": "no"}, {"prompt": "Your prompt"}),
    "seq2seq": (
        lambda folder: save_family("bart", folder),
        lambda t, n: {"prompt": t, "completion": n},
        {"prompt": "Your text"},
    ),
    "classification": (save_gpt, lambda t, n: {"text": t, "label": n}, {"text": "Your text"}),
    "multi-label": (save_distilbert, lambda t, n: {"text": t, "label": [n, "any"]}, {"text": "Your text"}),
    "regression": (save_distilbert, lambda t, n: {"text": t, "label": ord(n[0]) / 7}, {"text": "Your text"}),
    "token-classification": (save_distilbert, tagged, {"tokens": ["Ada", "lives", "in", "London"]}),
    "image-classification": (
        save_vit,
        lambda t, n: {"image": "image.png", "label": n},
        {"image": "image.png"},
    ),
    "embedding": (save_distilbert, lambda t, n: {"anchor": t, "positive": t[::-1]}, {"text": "Your text"}),
    "vision-language": (
        lambda folder: save_vlm("llava", folder),
        pictured,
        {"prompt": "What is this?", "images": ["image.png"]},
    ),
}


def test_every_task_has_a_snippet():
    assert all(task.pipeline_tag for name, task in TASKS.items() if task.head is not None)


@pytest.mark.parametrize("task", CASES)
def test_a_cards_snippet_predicts_as_the_run_does(tmp_path, train, mpt, capsys, monkeypatch, task):
    if task == "embedding":
        pytest.importorskip("sentence_transformers")
    save, record, asked = CASES[task]
    base = save(tmp_path / "base")
    (tmp_path / "base/README.md").write_text("---\nlicense: mit\n---\n")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8))
    image.save(tmp_path / "image.png")
    data = write_records(tmp_path / "data.jsonl", list(map(record, TEXTS, NAMES)))
    if task == "image-classification":
        for index, name in enumerate(NAMES):
            (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
            image.rotate(90 * index).save(tmp_path / "images" / name / f"{index}.png")
        data = {"path": str(tmp_path / "images")}
    model = {"hf": base, "lora": {"rank": 2, "targets": ["all-linear"]}, "args": {"token": SECRET}}
    settings = {"steps": 2, "batch_size": 4, "eval_every": None, "eval_at_start": True}
    if task == "vision-language":  # untaught, it writes special tokens, which only the snippet leaves out
        settings["steps"] = 40
    run = train(model, {"train": data, "val": data}, train=settings, log={"answers": 0})
    source = "image.png" if "image" in asked else write_records(tmp_path / "ask.jsonl", [asked])["path"]
    options = ["--max-new-tokens", 64] if "prompt" in asked else []
    predicted = mpt.rows("predict", run.folder, source, *options)[0]["prediction"]

    for out, options in ((tmp_path / "adapter", []), (tmp_path / "merged", ["--merge"])):
        said = mpt("export", run.folder, out, *options).splitlines()
        assert said[-2:] == [
            f"  Upload: hf upload {out.name} {out} . --private",
            f"  Run:    cd {out} && python example.py",
        ]
        text, card = (out / "README.md").read_text(), hub.ModelCard.load(out / "README.md")
        assert (card.data.license, card.data.pipeline_tag) == ("mit", TASKS[task].pipeline_tag)
        before, after = (run.events("validated")[at]["metrics"]["val_loss"] for at in (0, -1))
        assert f"| val_loss | {before:.4g} | {after:.4g} |" in text
        assert not any(private in text for private in (SECRET, tmp_path.parent.name, "zebra"))
        (snippet,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        assert snippet == (out / "example.py").read_text()

        monkeypatch.chdir(out)
        monkeypatch.setattr("builtins.input", lambda prompt: str(tmp_path / "image.png"))
        capsys.readouterr()
        exec(snippet, names := {})
        printed = capsys.readouterr().out.removesuffix("\n")
        if task == "embedding":
            torch.testing.assert_close(names["vectors"][0].tolist(), predicted, atol=1e-4, rtol=0)
        elif task == "regression":
            assert ast.literal_eval(printed) == pytest.approx([predicted], abs=1e-4)
        elif isinstance(predicted, list):
            assert sorted(ast.literal_eval(printed)) == sorted(predicted)
        else:
            assert printed == predicted


def test_a_rerankers_snippet_prints_the_chance_of_a_match(tmp_path, train, mpt, capsys, monkeypatch):
    base = save_bert(tmp_path / "base", "BertForSequenceClassification", num_labels=1)
    records = [{"text": text, "text_pair": text[::-1], "label": at % 2} for at, text in enumerate(TEXTS)]
    run = train({"hf": base}, {"train": write_records(tmp_path / "data.jsonl", records)})
    asked = write_records(tmp_path / "ask.jsonl", [{"text": "Your query", "text_pair": "Your passage"}])
    logit = mpt.rows("predict", run.folder, asked["path"])[0]["logit"]
    mpt("export", run.folder, out := tmp_path / "out")
    monkeypatch.chdir(out)
    capsys.readouterr()
    exec((out / "example.py").read_text(), {})
    assert float(capsys.readouterr().out) == pytest.approx(torch.tensor(logit).sigmoid().item(), abs=1e-4)


def test_an_adapters_snippet_gives_its_base_the_runs_rounding_and_new_tokens(
    tmp_path, train, mpt, monkeypatch
):
    # That kernel computes in bf16, and takes no layer as narrow as these.
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").nn.modules, "has_avx512bf16", lambda: False)
    base, new = save_family("llama", tmp_path / "base"), [f"<{index}>" for index in range(8)]
    data = write_records(tmp_path / "data.jsonl", [{"text": f"{text}<7>"} for text in TEXTS])
    run = train({"hf": base, "lora": {}, "quantize": "nf4", "new_tokens": new}, {"train": data})
    (run.folder / "frozen.safetensors").unlink()  # as after training on a model from the hub
    logits = []
    for out, options in ((tmp_path / "adapter", []), (tmp_path / "merged", ["--merge"])):
        mpt("export", run.folder, out, *options)
        monkeypatch.chdir(out)
        exec((out / "example.py").read_text(), names := {})
        logits.append(names["model"](**names["tokenizer"]("a cat<7>", return_tensors="pt")).logits)
    torch.testing.assert_close(*logits, rtol=0, atol=1e-3)


def test_a_regressions_snippet_prints_a_probability_where_bce_trained_it(
    tmp_path, train, mpt, capsys, monkeypatch
):
    records = [{"text": text, "label": (at + 1) / 5} for at, text in enumerate(TEXTS)]
    data = {"train": write_records(tmp_path / "data.jsonl", records)}
    run = train({"hf": save_distilbert(tmp_path / "base")}, data, loss="bce")
    asked = write_records(tmp_path / "ask.jsonl", [{"text": "Your text"}])
    predicted = mpt.rows("predict", run.folder, asked["path"])[0]["prediction"]
    mpt("export", run.folder, out := tmp_path / "out")
    monkeypatch.chdir(out)
    capsys.readouterr()
    exec((out / "example.py").read_text(), {})
    assert ast.literal_eval(capsys.readouterr().out) == pytest.approx([predicted], abs=1e-4)


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_the_snippet_for_a_model_from_a_target_loads_what_was_trained(
    tmp_path, train, mpt, monkeypatch, options
):
    base, user = save_gpt(tmp_path / "base"), lora_models.__name__
    model = {"target": f"{user}:language_model", "args": {"folder": base}, "lora": {"targets": ["c_attn"]}}
    run = train(model, {"train": toy("sentences"), "val": toy("sentences")}, step=f"{user}:step")
    mpt("export", run.folder, out := tmp_path / "out", *options)
    monkeypatch.chdir(out)
    (snippet,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    exec(snippet, names := {} if options else {"model": lora_models.language_model(base)})
    loss = lora_models.step(names["model"], whole(everything_of(toy("sentences"))[0].train))
    assert loss.item() == pytest.approx(run.metrics["val_loss"], abs=1e-5)

import http.server
import importlib.util
import json
import shutil
import socket
import threading
from pathlib import Path

import pytest
import torch

from mpt.checkpoint.weights import load_weights
from mpt.data.pretrained import Pretrained
from mpt.errors import InputError
from mpt.models.hf_export import export_pretrained
from tests.support import tiny_hf
from tests.support.building import everything_of
from tests.support.tiny_hf import write_records

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TRAIN, HELD_OUT = tiny_hf.sentences(60), tiny_hf.sentences(7, seed=1)
UNEQUAL = {"workers": [{"device": "cpu"}, {"device": "cpu", "slowdown": 2, "micro_batch_size": 2}]}
LORA = {"rank": 2, "alpha": 8}


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    return tiny_hf.save_gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_hf.save_distilbert(tmp_path_factory.mktemp("bert"))


def job(folder, model, record=lambda text: {"text": text}, steps=10, **keys):
    data = {
        "train": write_records(folder / "train.jsonl", map(record, TRAIN)),
        "val": write_records(folder / "val.jsonl", map(record, HELD_OUT)),
        "shuffle": False,
    }
    defaults = {
        "optimizer": {"lr": 5e-3, "weight_decay": 0},
        "precision": {"mode": "fp32"},
        "distributed": UNEQUAL,
    }
    return {"model": model, "data": data, "train": {"steps": steps, "batch_size": 6}} | defaults | keys


def language_batch(tokenizer, texts):
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def export(run, out, merge=False, dtype=torch.float32):
    export_pretrained(run.folder, load_weights(run.folder), out, dtype, merge)
    return out


def held_out_loss(folder):
    batch = language_batch(transformers.AutoTokenizer.from_pretrained(folder), HELD_OUT)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch).loss.item()


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_two_unequal_workers_follow_a_plain_loop_and_the_export_gives_their_loss(pool, tmp_path, gpt, lora):
    run = pool.train(job(tmp_path, {"hf": gpt, "lora": lora}), tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=8, fan_in_fan_out=True))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0), []
    for start in range(0, 60, 6):
        optimizer.zero_grad()
        loss = model(**language_batch(tokenizer, TRAIN[start : start + 6])).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.series("loss") == pytest.approx(losses, abs=1e-4)
    assert run.progress["tokens"] == sum(len(tokenizer.encode(text)) + 1 for text in TRAIN)
    assert all("lora_" in name for name in run.weights()) == bool(lora)
    reported = pytest.approx(run.metrics["val_loss"], abs=1e-5)
    assert held_out_loss(gpt) != reported
    assert held_out_loss(export(run, tmp_path / "out")) == reported
    if lora:
        assert held_out_loss(export(run, tmp_path / "merged", merge=True)) == reported
        assert not (tmp_path / "merged" / "adapter_config.json").exists()


@pytest.mark.parametrize(("base", "lora"), [("bert", None), ("bert", LORA), ("gpt", LORA)])
def test_an_exported_classifier_gives_the_reported_loss_without_its_base(pool, tmp_path, request, base, lora):
    def record(text):
        return {"text": text, "label": "cat" if "cat" in text else "dog" if "dog" in text else "neither"}

    folder = shutil.copytree(request.getfixturevalue(base), tmp_path / "base")
    run = pool.train(job(tmp_path, {"hf": str(folder), "lora": lora}, record), tmp_path / "run")
    shutil.rmtree(folder)
    out = export(run, tmp_path / "out", merge=bool(lora))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    batch = transformers.AutoTokenizer.from_pretrained(out)(HELD_OUT, padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[record(text)["label"]] for text in HELD_OUT])
    output = model(**batch, labels=labels)
    accuracy = (output.logits.argmax(1) == labels).double().mean().item()
    f1 = pytest.importorskip("sklearn.metrics").f1_score(labels, output.logits.argmax(1), average="macro")
    expected = {"val_loss": output.loss.item(), "val_accuracy": accuracy, "val_macro_f1": f1}
    assert run.metrics == pytest.approx(expected, abs=1e-5)


def test_an_adapter_resumes_exactly_and_exports_in_half(pool, tmp_path, gpt):
    keys = job(tmp_path, {"hf": gpt, "lora": LORA}, distributed={"workers": 2, "policy": "ddp"})
    straight = pool.train(keys, tmp_path / "straight")
    assert pool.train(keys, tmp_path / "run", stop_after=4).outcome.reason == "signal"
    resumed = pool.train(keys, tmp_path / "run", resume=True)
    torch.testing.assert_close(resumed.weights(), straight.weights(), rtol=0, atol=0)
    out = export(resumed, tmp_path / "out", merge=True, dtype=torch.bfloat16)
    assert transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto").dtype == torch.bfloat16


def test_lora_targets_are_names_or_globs(tmp_path, gpt):
    source = write_records(tmp_path / "a.jsonl", [{"text": "a cat"}])
    module = everything_of(source, model={"hf": gpt, "lora": {"targets": ["c_fc", "*.attn.c_proj"]}})[
        1
    ].module
    adapted = {name.split(".h.0.")[1] for name, part in module.named_modules() if hasattr(part, "lora_A")}
    assert adapted == {"mlp.c_fc", "attn.c_proj"}
    with pytest.raises(InputError, match=r"model\.lora\.targets.*matches nothing"):
        everything_of(source, model={"hf": gpt, "lora": {"targets": ["c_fc", "q_proj"]}})


def test_an_encoder_is_not_trained_as_a_causal_model(tmp_path, bert):
    with pytest.raises(InputError, match="not a causal language model"):
        everything_of(write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model={"hf": bert})


def test_a_model_of_another_kind_is_told_the_way_by_a_target(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"(?s)wav2vec2 model, and mpt has no task.*model: net\.py:load"):
        everything_of(tmp_path / "sounds", model={"hf": str(tmp_path)})


def test_a_models_own_code_runs_only_with_the_key(tmp_path, gpt, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, proof = shutil.copytree(gpt, tmp_path / "custom"), tmp_path / "ran"
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"model_type": "custom", "auto_map": {"AutoConfig": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(
        f"from transformers import GPT2Config\nopen({str(proof)!r}, 'w').close()\n"
        "class Own(GPT2Config):\n    model_type = 'custom'\n"
    )
    with pytest.raises(InputError, match=r"set model\.trust_remote_code: true"):
        everything_of(write_records(tmp_path / "a.jsonl", [{"text": "a"}]), model={"hf": str(folder)})
    assert not proof.exists()
    assert Pretrained.find(str(folder), None, True).config.model_type == "custom" and proof.exists()


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_extra_is_named(tmp_path, gpt, monkeypatch, package):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == package else find_spec(name, *a)
    )
    with pytest.raises(InputError, match=rf"needs {package}.* hf extra. Run: .* -m pip install"):
        everything_of(
            write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model={"hf": gpt, "lora": LORA}
        )


def test_a_folder_without_a_tokenizer_is_refused(tmp_path, gpt):
    folder = shutil.copytree(gpt, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        everything_of(write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model={"hf": str(folder)})


def test_an_unreachable_hub_is_named(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with socket.socket() as closed:  # bound, so that nothing else can take the port, and never listening
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(InputError, match=f"the hub at {endpoint} cannot be reached"):
            Pretrained.find("someone/model", None, False)
        assert Pretrained("someone/model", "a" * 40, False).options["local_files_only"]


def test_a_hub_that_refuses_is_not_called_unreachable(tmp_path, monkeypatch):
    from huggingface_hub import constants

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        with pytest.raises(InputError, match="HTTP 403"):
            Pretrained.find("someone/model", None, False, {"cache_dir": str(tmp_path)})
        assert "local_files_only" not in Pretrained("someone/model", "a" * 40, False).options
        server.shutdown()


def test_the_hub_is_not_asked_for_what_the_cache_knows(tmp_path, monkeypatch):
    commit, model = "a" * 40, tmp_path / "models--someone--model"
    known = {"snapshots": "config.json", ".no_exist": "chat_template.json"}
    for kind, name in known.items():
        (model / kind / commit).mkdir(parents=True)
        (model / kind / commit / name).write_text("{}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **options: pytest.fail("asked"))
    pretrained = Pretrained("someone/model", commit, False, {"cache_dir": str(tmp_path)})
    assert pretrained.file("config.json") == model / "snapshots" / commit / "config.json"
    assert pretrained.file("chat_template.json") is None


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(tmp_path, gpt):
    _, built, _ = everything_of(write_records(tmp_path / "a.jsonl", [{"text": "a cat"}]), model={"hf": gpt})
    assert not built.module.use_kernels


def test_a_real_model_is_pinned_learns_and_exports(pool, tmp_path):
    try:
        revision = Pretrained.find("distilbert/distilgpt2", None, False).revision
    except InputError as error:
        pytest.skip(str(error))
    keys = job(tmp_path, {"hf": "distilbert/distilgpt2", "lora": LORA}, steps=3, distributed={"workers": 1})
    run = pool.train(keys, tmp_path / "run")
    assert len(revision) == 40 and run.events("started")[0]["model_origin"]["revision"] == revision
    assert sum(file.stat().st_size for file in Path(run.folder).rglob("*.safetensors")) < 5e6
    assert held_out_loss(export(run, tmp_path / "out")) == pytest.approx(run.metrics["val_loss"], abs=1e-4)
    assert run.metrics["val_loss"] < held_out_loss("distilbert/distilgpt2")


def test_the_task_key_makes_a_language_model_of_labelled_records(pool, gpt, tmp_path):
    def labelled(text):
        return {"text": text, "label": len(text) % 2}

    model = {"hf": str(gpt), "task": "causal-lm"}
    run = pool.train(job(tmp_path, model, labelled, steps=1), tmp_path / "run")
    assert "val_perplexity" in run.events("validated")[-1]["metrics"]

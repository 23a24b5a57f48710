"""Fine-tunes that a release wrote, with their `model.json` and `pretrained/`, open in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.inference.conftest import mpt  # noqa: F401
from tests.promises.test_stored_runs import fields
from tests.support.cli import read_report

# LoRA of a GPT-2 on one worker; a whole DistilBERT under `sharding: optimizer`. Each took three steps.
RUNS = {"chat": ["chats.jsonl", "--max-new-tokens", 4], "classifier": ["labels.jsonl"]}


@pytest.fixture
def project(tmp_path, monkeypatch, mpt):  # noqa: F811
    """A copy of the fixture, which was written in /project, and the commands that run in it."""
    folder = shutil.copytree(Path(__file__).with_name("format-1-pretrained"), tmp_path / "project")
    for file in *folder.glob("*/config.yaml"), *folder.glob("*/pretrained/*.json"):
        file.write_text(file.read_text("utf-8").replace("/project", str(folder)), "utf-8")
    monkeypatch.chdir(folder)
    return folder, mpt


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]


@pytest.mark.parametrize("run", RUNS)
def test_it_is_inspected(project, run):
    folder, command = project
    then, now = read_report(folder / run), json.loads(command("inspect-run", run, "--json"))
    assert fields(then) <= fields(now)
    for key in "status", "sharding", "steps", "samples", "tokens", "final":
        assert now[key] == then[key]


@pytest.mark.parametrize("run", RUNS)
def test_it_is_evaluated_to_the_loss_that_it_recorded(project, run):
    folder, command = project
    recorded = read_report(folder / run)["final"]["val_loss"]
    assert json.loads(command("eval", run, "--json"))["val_loss"] == pytest.approx(recorded, abs=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_it_predicts_as_it_did(project, run):
    folder, command = project
    then, now = rows(folder / f"{run}-predictions.jsonl"), command.rows("predict", run, *RUNS[run])
    for old, new in zip(then, now, strict=True):
        assert new["prediction"] == old["prediction"]
        assert new.get("score") == pytest.approx(old.get("score"), abs=1e-5)


def test_it_is_exported_with_its_classes_and_tokenizer(project):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder, command = project
    shutil.rmtree(folder / "bert")
    command("export", "classifier", "out")
    model = AutoModelForSequenceClassification.from_pretrained(folder / "out")
    tokenizer, records = AutoTokenizer.from_pretrained(folder / "out"), rows(folder / "labels.jsonl")
    texts = [record["text"] for record in records]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=12, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[record["label"]] for record in records])
    recorded = read_report(folder / "classifier")["final"]["val_loss"]
    assert model(**batch, labels=labels).loss.item() == pytest.approx(recorded, abs=1e-5)


def test_a_failure_and_a_gain_keep_their_fields(project):
    folder, command = project
    gain = {"event": "gain", "step": 3, "ratio": 1.4, "alone_rank": 0, "message": "", "fix": None}
    ended = {
        "event": "ended",
        "status": "failed",
        "exit_status": 1,
        "message": "no",
        "rank": 1,
        "traceback": "",
    }
    for name, event in ("workers", gain), ("launcher", ended):
        with (folder / f"classifier/events/{name}.jsonl").open("a") as file:
            print(json.dumps(event | {"time": 2e9}), file=file)
    report = json.loads(command("inspect-run", "classifier", "--json"))
    assert report["gain"].items() >= {"ratio": 1.4, "alone_rank": 0, "fix": None}.items()
    assert report["error"].items() >= {"message": "no", "rank": 1, "traceback": ""}.items()


@pytest.mark.parametrize("run", RUNS)
def test_it_resumes_to_the_loss_of_an_unbroken_run(project, pool, run):
    folder, _ = project
    config = yaml.safe_load((folder / run / "config.yaml").read_text())
    config["train"]["epochs"] = 2
    config["distributed"] |= {"workers": 1, "sharding": "none"}
    resumed = pool.train(config, folder / run, resume=True)
    assert resumed.events("started")[-1]["step"] == 3
    unbroken = pool.train(config, folder / "unbroken")
    assert resumed.metrics["val_loss"] == pytest.approx(unbroken.metrics["val_loss"], abs=1e-4)

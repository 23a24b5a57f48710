import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from mpt.checkpoint.weights import load_weights
from mpt.models.hf_export import export_pretrained
from tests.support import tiny_hf, toys
from tests.support.cli import read_report, run_mpt
from tests.support.oracle import toy
from tests.support.tiny_hf import write_records

STORED = Path(__file__).parents[1] / "promises" / "format-1"
TEXTS = tiny_hf.sentences(11, seed=2)


def labelled(texts):
    return [{"body": text, "label": "cat" if "cat" in text else "none"} for text in texts]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    pytest.importorskip("transformers")
    return tiny_hf.save_distilbert(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def sorter(train, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorter")
    data = {
        key: write_records(folder / f"{key}.jsonl", labelled(texts)) | {"fields": {"text": "body"}}
        for key, texts in (("train", tiny_hf.sentences(20)), ("val", TEXTS))
    }
    run = train({"hf": base}, data | {"max_length": 12}, steps=8)
    (folder / "train.jsonl").unlink()
    return run


@pytest.fixture
def stored(tmp_path):
    """Runs of release 0.1, of a user's own model."""
    return shutil.copytree(STORED, tmp_path / "project")


def stored_model(project, file="together/model.safetensors"):
    code = runpy.run_path(str(project / "job.py"))
    model = code["net"]()
    model.load_state_dict(load_file(project / file))
    return model, *code["samples"]().tensors


def test_eval_repeats_the_report_on_its_own_data_and_on_a_file(mpt, sorter, tmp_path):
    reported = [pytest.approx(sorter.metrics | {"samples": 11}, rel=1e-6)]
    assert mpt.rows("eval", sorter.folder, "--json") == reported
    for name in ("body", "text", "words"):
        file = write_records(
            tmp_path / "a.jsonl", [{name: r["body"], "label": r["label"]} for r in labelled(TEXTS)]
        )
        mapping = ["--field", "text=words"] * (name == "words")
        assert mpt.rows("eval", sorter.folder, "--data", file["path"], *mapping, "--json") == reported


def test_predictions_are_those_of_transformers_on_the_export(mpt, sorter, tmp_path):
    import transformers

    export_pretrained(sorter.folder, load_weights(sorter.folder), tmp_path / "out", torch.float32, False)
    classify = transformers.pipeline(
        "text-classification", str(tmp_path / "out"), truncation=True, max_length=12
    )
    write_records(tmp_path / "new.jsonl", [{"body": text, "score": at} for at, text in enumerate(TEXTS)])
    assert mpt.rows("predict", sorter.folder, "new.jsonl") == [
        {"body": text, "input_score": at, "prediction": best["label"], "score": pytest.approx(best["score"])}
        for at, (text, best) in enumerate(zip(TEXTS, classify(TEXTS), strict=True))
    ]
    assert "were cut to 12 tokens" in mpt.stderr and 'written as "input_score"' in mpt.stderr


def test_bad_input_is_named_and_nothing_is_lost(mpt, sorter, tmp_path):
    run, out = sorter.folder, tmp_path / "out.csv"
    file = write_records(tmp_path / "a.jsonl", [{"body": "cat"}, {"body": 3}, {"body": "dog"}])["path"]
    out.write_text("earlier")
    mpt.refuses(r'a.jsonl:2: the field "body" must be a string', "predict", run, file, "--out", out)
    assert out.read_text() == "earlier"
    mpt.refuses("would replace the input", "predict", run, file, "--out", file)
    mpt.refuses("must end in .jsonl, .csv or .parquet", "predict", run, file, "--out", "a.xlsx")
    mpt.refuses('asks for "bdy"', "predict", run, file, "--field", "text=bdy")
    (tmp_path / "b.jsonl").write_text('{"text": "cat"}\n{"text": "\\ud83d"}\n')
    mpt.refuses("b.jsonl:2: .* half of a character", "predict", run, tmp_path / "b.jsonl")
    mpt.refuses("needs a model that writes text", "chat", run)
    mpt.refuses("does nothing to a trained model", "eval", run, "optimizer.lr=1")
    mpt.refuses("is not a run folder", "eval", tmp_path)
    mpt.refuses(f"Give one inside it, such as .*{run.name}", "eval", run.parent)


def test_files_that_are_left_out_are_named(mpt, sorter, tmp_path):
    (tmp_path / "new").mkdir()
    write_records(tmp_path / "new" / "a.jsonl", labelled(TEXTS))
    (tmp_path / "new" / "photo.heic").touch()
    for command in (["predict", sorter.folder], ["eval", sorter.folder, "--data"]):
        mpt(*command, tmp_path / "new")
        assert "left out 1 file of new: photo.heic" in mpt.stderr


def test_a_table_is_read_as_the_runs_was_or_as_a_mapping_says(mpt, train, base, sorter, tmp_path):
    texts = ['"cat" sat', '"dog"', "a cat", "home"]
    table = "text\tlabel\n" + "".join(f"{r['body']}\t{r['label']}\n" for r in labelled(texts))
    for name in ("a.tsv", "b.tsv"):
        (tmp_path / name).write_text(table)
    mpt.refuses("give INPUT as a mapping", "predict", sorter.folder, tmp_path / "b.tsv")
    mpt.refuses("quotd: ", "predict", sorter.folder, "{path: b.tsv, quotd: false}")
    rows = mpt.rows("predict", sorter.folder, f"{{path: {tmp_path / 'b.tsv'}, quoted: false}}")
    assert [row["text"] for row in rows] == texts
    source = {"path": str(tmp_path / "a.tsv"), "quoted": False}
    run = train({"hf": base}, {"train": source}, steps=1)
    assert [row["text"] for row in mpt.rows("predict", run.folder, tmp_path / "b.tsv")] == texts


def test_eval_warns_when_the_held_out_samples_are_no_longer_the_runs(mpt, train, base, tmp_path):
    source, model = write_records(tmp_path / "a.jsonl", labelled(TEXTS)), {"hf": base}
    run = train(model, {"train": source | {"fields": {"text": "body"}}, "val_fraction": 0.3}, steps=1)
    mpt("eval", run.folder)
    assert "has changed" not in mpt.stderr
    write_records(tmp_path / "a.jsonl", labelled(TEXTS[::-1]))
    mpt("eval", run.folder)
    assert "samples that the model was trained on" in mpt.stderr


def test_a_stored_run_of_a_users_model_repeats_its_figures_from_where_it_now_is(mpt, stored):
    final = read_report(stored / "together")["final"]
    expected = {name: value for name, value in final.items() if name.startswith("val_") and value} | {
        "samples": 40
    }
    assert "val_ema_loss" in expected
    assert mpt.rows("eval", stored / "together", "distributed.workers=1", "--json") == [
        pytest.approx(expected)
    ]
    assert "has changed" not in mpt.stderr


@pytest.mark.parametrize("given", ["a.npz", "a.jsonl", "job.py:samples"])
def test_a_users_model_predicts_on_arrays_records_and_a_dataset(mpt, stored, given):
    model, inputs, _ = stored_model(stored)
    np.savez(stored / "a.npz", x=inputs.numpy())
    write_records(stored / "a.jsonl", [{"input": row} for row in inputs.tolist()])
    rows = mpt.rows("predict", stored / "together", stored / given, "distributed.workers=1")
    scores, classes = model(inputs).softmax(1).max(1)
    assert [row["prediction"] for row in rows] == classes.tolist()
    assert [row["score"] for row in rows] == pytest.approx(scores.tolist())


def test_a_config_is_scored_untrained(mpt, stored):
    job = {"model": {"target": "job.py:net"}, "data": {"train": "job.py:samples", "val": "job.py:samples"}}
    (stored / "a.yaml").write_text(yaml.safe_dump(job))
    _, inputs, labels = stored_model(stored)
    torch.manual_seed(0)
    loss = torch.nn.functional.cross_entropy(runpy.run_path(str(stored / "job.py"))["net"]()(inputs), labels)
    [metrics] = mpt.rows("eval", stored / "a.yaml", "distributed.workers=1", "--json")
    assert metrics["val_loss"] == pytest.approx(loss.item())


def test_two_workers_keep_the_order_and_standard_output_holds_only_rows(stored):
    model, inputs, _ = stored_model(stored)
    with (stored / "job.py").open("a") as code:
        code.write("\nprint('loading')\n")
    write_records(
        stored / "a.jsonl", [{"id": "x" * (at % 7), "input": row} for at, row in enumerate(inputs.tolist())]
    )
    done = run_mpt(
        "predict", "together", "a.jsonl", "train.eval_batch_size=3", "distributed.workers=2", cwd=stored
    )
    scores = [json.loads(line)["score"] for line in done.stdout.splitlines()]
    assert scores == pytest.approx(model(inputs).softmax(1).amax(1).tolist())
    assert "loading" in done.stderr


@pytest.mark.parametrize("checkpoint", ["final", "latest"])
def test_extra_state_that_is_no_tensor_reaches_eval_and_the_export(train, mpt, tmp_path, checkpoint):
    run = train(toy("Warming"), {"train": toy("points"), "val": toy("points", seed=1)}, steps=5)
    (scores,) = mpt.rows("eval", run.folder, "--checkpoint", checkpoint, "--json")
    assert scores["val_loss"] == pytest.approx(run.metrics["val_loss"], abs=1e-6)

    mpt("export", run.folder, tmp_path / "model.pt", "--checkpoint", checkpoint)
    (model := toys.Warming()).load_state_dict(torch.load(tmp_path / "model.pt"))
    assert model.passes == 5
    assert "only an export to a .pt file" in mpt("export", run.folder, tmp_path / "model.safetensors")

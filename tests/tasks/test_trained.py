import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mpt.checkpoint.weights import load_weights
from mpt.config import FileSource
from mpt.errors import InputError
from mpt.tasks.trained import load_trained
from tests.support import tiny_hf
from tests.support.building import whole

STORED = Path(__file__).parents[1] / "promises" / "format-1"
RECORDS = [{"text": text, "label": "cat" if "cat" in text else "none"} for text in tiny_hf.sentences(12)]


def metrics_of(trained, source):
    with torch.no_grad():
        output = trained.objective.evaluate(trained.model, whole(source), source.size)
    return trained.objective.metrics({"loss": output.loss.item()}, output.sums)


@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt", "hf-classifier", "hf-lora"])
def test_a_run_repeats_its_metrics_without_its_training_data_and_without_its_spec(pool, tmp_path, name):
    if name in ("mlp", "cnn"):
        model, val = {"name": name, "args": {"width": 4}}, tmp_path / "val.npz"
        np.savez(
            val, x=np.random.RandomState(0).randint(255, size=(12, 36, 9), dtype="u1"), y=np.arange(12) % 3
        )
    else:
        pytest.importorskip("transformers")
        model = {"name": "gpt", "args": {"width": 8, "depth": 1}}
        tiny_hf.write_records(val := tmp_path / "val.jsonl", RECORDS)
        if name != "gpt":
            lora = {"lora": {"rank": 2}, "task": "causal-lm"} if name == "hf-lora" else {}
            model = {"hf": tiny_hf.save_gpt(tmp_path / "base"), **lora}
    train = shutil.copy(val, tmp_path / f"train{val.suffix}")
    job = {
        "model": model,
        "data": {"train": str(train), "val": str(val)},
        "optimizer": {"lr": 0.01},
        "train": {"steps": 2, "batch_size": 4},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 1},
    }
    run = pool.train(job, tmp_path / "run")
    train.unlink()
    shutil.rmtree(tmp_path / "base", ignore_errors=True)
    trained = load_trained(run.folder)
    assert metrics_of(trained, trained.open()) == pytest.approx(run.metrics, rel=1e-5)
    assert all(parameter.grad is None for parameter in trained.model.parameters())
    (run.folder / "model.json").unlink()
    derived = load_trained(run.folder, "latest")
    assert metrics_of(derived, derived.open(FileSource(path=str(val)))) == pytest.approx(
        run.metrics, rel=1e-5
    )


def test_a_stored_run_of_a_users_model_loads_and_changed_code_is_named(tmp_path):
    run = shutil.copytree(STORED / "together", tmp_path / "run")
    code = shutil.copy(STORED / "job.py", tmp_path / "stored_job.py")
    config = (run / "config.yaml").read_text().replace("/project/job.py", str(code))
    (run / "config.yaml").write_text(config.replace("/project", str(tmp_path)))
    trained = load_trained(run, ema=True)
    torch.testing.assert_close(trained.model.state_dict(), load_weights(run, ema=True))
    assert trained.tokenizer is None and trained.open().size == 40
    (run / "config.yaml").write_text(config.replace(f"{code}:net", "torch.nn:Tanh"))
    with pytest.raises(InputError, match=r"do not fit its model: 0\.\w+ is unknown"):
        load_trained(run)

"""A fine-tune that is divided among workers resumes from the run's own files, to an unbroken run's losses."""

import shutil

import pytest

from tests.models.test_round_trip import job
from tests.support.families import save_family

CAPPED = {"device": "cpu", "memory": "4GiB"}


@pytest.mark.parametrize(
    ("family", "model", "distributed"),
    [
        ("gpt2", {}, {"workers": [CAPPED, CAPPED], "sharding": "full"}),
        ("llama", {"lora": {}, "quantize": "nf4"}, {"workers": [CAPPED, CAPPED], "sharding": "pipeline"}),
        pytest.param(
            "llama", {"lora": {}}, {"workers": [CAPPED], "offload": "frozen"}, marks=pytest.mark.long
        ),
        pytest.param("llama", {"lora": {}}, {"workers": 2, "sharding": "full"}, marks=pytest.mark.long),
        pytest.param("llama", {}, {"workers": [CAPPED] * 2, "sharding": "optimizer"}, marks=pytest.mark.long),
        pytest.param("llama", {}, {"workers": [CAPPED] * 2, "sharding": "pipeline"}, marks=pytest.mark.long),
    ],
)
def test_it_resumes_without_its_base(pool, tmp_path, family, model, distributed):
    base = save_family(family, tmp_path / "base")
    config = job(tmp_path, "causal-lm", {"hf": base, **model}) | {
        "distributed": distributed | {"policy": "ddp"}
    }
    whole = pool.train(config, tmp_path / "whole")
    pool.train(config, tmp_path / "run", stop_after=1)
    shutil.rmtree(base)
    resumed = pool.train(config, tmp_path / "run", resume=True)
    assert resumed.events("started")[-1]["step"] == 1
    assert resumed.series("loss") == pytest.approx(whole.series("loss"), abs=1e-5)
    assert resumed.metrics["val_loss"] == pytest.approx(whole.metrics["val_loss"], abs=1e-5)

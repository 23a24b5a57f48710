"""A fine-tune that is divided among workers resumes from the run's own files, to an unbroken run's losses."""

import shutil

import peft
import pytest
from safetensors.torch import save_file

from tests.models.test_round_trip import job
from tests.models.test_starting_points import assert_same
from tests.support.building import everything_of
from tests.support.families import model_class, save_family
from tests.support.pool import train_as_hosts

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


@pytest.mark.parametrize("task", ["dpo", pytest.param("causal-lm", marks=pytest.mark.long)])
def test_another_host_takes_the_first_ones_weights_and_reference(pool, tmp_path, task):
    base = save_family("llama", tmp_path / "base")
    config = job(tmp_path, task, {"hf": base}) | {"distributed": {"workers": 2, "policy": "ddp"}}
    whole = pool.train(config, tmp_path / "whole")
    run = pool.train(config, tmp_path / "run", stop_after=1)
    save_file(whole.weights(), f"{base}/model.safetensors", {"format": "pt"})
    pool.call(2, train_as_hosts, pool.job(config, run.folder, resume=True))
    assert run.series("loss") == pytest.approx(whole.series("loss"), abs=1e-5)


def test_an_adapter_on_the_hub_trains_on_and_resumes(pool, tmp_path):
    cache = tmp_path / "cache"

    def published(name):
        (refs := cache / f"models--someone--{name}/refs").mkdir(parents=True)
        (refs / "main").write_text("a" * 40)
        return refs.with_name("snapshots") / ("a" * 40)

    base = model_class("llama").from_pretrained(save_family("llama", published("base")))
    base.name_or_path = "someone/base"
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    theirs.save_pretrained(published("adapter"), save_embedding_layers=False)
    model = {"hf": "someone/adapter", "args": {"cache_dir": str(cache), "local_files_only": True}}
    config = job(tmp_path, "causal-lm", model)
    assert_same(everything_of(config["data"]["train"], model=model)[1].module, theirs)
    whole = pool.train(config, tmp_path / "whole")
    pool.train(config, tmp_path / "run", stop_after=1)
    resumed = pool.train(config, tmp_path / "run", resume=True)
    assert resumed.series("loss") == pytest.approx(whole.series("loss"), abs=1e-5)

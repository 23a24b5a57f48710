"""Runs of the release before the defaults changed resume to the losses that it gave them itself."""

import shutil
from pathlib import Path

import pytest
import torch

from mpt.runs.migration import read_run_config
from tests.inference.conftest import mpt  # noqa: F401
from tests.support.building import everything_of

# `pictures` mirrors its images, has a class named test, and holds out copies of what it trains on.
# `packed` is LoRA on a checkpoint that bitsandbytes saved, and cuts a record at 1,024 tokens.
THIRD_AND_FOURTH_LOSS = {"pictures": [0.86317939, 0.80285317], "packed": [5.2753339, 5.2207766]}


@pytest.fixture
def project(tmp_path):
    """A copy of the fixture, which was written in /project."""
    folder = shutil.copytree(Path(__file__).with_name("earlier-defaults"), tmp_path / "project")
    for file in *folder.glob("*/config.yaml"), *folder.glob("*/pretrained/*.json"):
        file.write_text(file.read_text("utf-8").replace("/project", str(folder)), "utf-8")
    return folder


@pytest.mark.parametrize("run", THIRD_AND_FOURTH_LOSS)
def test_it_resumes_as_that_release_did(project, pool, run):
    config = read_run_config(project / run / "config.yaml").model_dump(mode="json")
    config["train"]["steps"] = 4
    pool.train(config, project / run, resume=True, stop_after=1)
    resumed = pool.train(config, project / run, resume=True)
    assert resumed.series("loss")[2:] == pytest.approx(THIRD_AND_FOURTH_LOSS[run], abs=1e-4)
    assert not resumed.notes("data-changed")


def test_an_adapter_on_a_packed_base_is_exported_and_trains_on(project, mpt):  # noqa: F811
    import peft
    import transformers

    mpt("export", project / "packed", project / "adapter")
    mpt("export", project / "packed", project / "merged", "--merge")
    load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(40, 60)[None]
    base = load(project / "nf4", device_map="cpu").dequantize()
    plain = base(tokens).logits
    wanted = peft.PeftModel.from_pretrained(base, project / "adapter")(tokens).logits
    assert (wanted - plain).abs().max() > 0.01
    start = {"hf": str(project / "nf4"), "init_from": str(project / "packed")}
    later = everything_of(project / "texts.jsonl", model=start)[1]
    for model in load(project / "merged"), later.module.eval():
        torch.testing.assert_close(model(tokens).logits, wanted, atol=1e-4, rtol=0)
    assert not later.notes

"""Nothing that a run starts from is lost unnoticed: a merged update, a reference, or a record's end."""

import contextlib
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mpt.config import dump_config
from mpt.errors import InputError
from mpt.runs.migration import read_run_config
from mpt.tasks.build import build_data, build_model
from tests.inference.conftest import mpt  # noqa: F401
from tests.models.test_round_trip import NF4, RECORDS, job
from tests.models.test_starting_points import built, llama, qlora  # noqa: F401
from tests.support.building import configure, data_of
from tests.support.building import whole as whole_batch
from tests.support.families import model_class
from tests.support.tiny_hf import write_records


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("update", [0, 0.02])
def test_a_merged_qlora_without_a_mark_is_known_by_its_weights(llama, tmp_path, built, dtype, update):  # noqa: F811
    options = {"quantization_config": transformers.BitsAndBytesConfig(**NF4), "device_map": "cpu"}
    values = model_class("llama").from_pretrained(llama, **options).dequantize().state_dict()
    for name in [name for name in values if "v_proj" in name]:
        values[name] += update * values[name].std() * torch.randn(values[name].shape)
    folder = shutil.copytree(llama, tmp_path / "merged")
    save_file({n: t.to(dtype) for n, t in values.items()}, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="erase that training") if update else contextlib.nullcontext():
        built(hf=str(folder), lora={}, quantize="nf4")


def test_dpo_keeps_its_reference_when_the_starting_weights_change(pool, llama, tmp_path, mpt):  # noqa: F811
    base = shutil.copytree(llama, tmp_path / "base")
    config = job(tmp_path, "dpo", {"hf": str(base)})
    whole = pool.train(config, tmp_path / "whole")
    pool.train(config, tmp_path / "run", stop_after=1)
    save_file(whole.weights(), base / "model.safetensors", {"format": "pt"})
    assert pool.train(config, tmp_path / "run", resume=True).series("loss") == whole.series("loss")
    other = write_records(tmp_path / "other.jsonl", RECORDS["dpo"][:2])["path"]
    mpt.refuses("started from have changed", "eval", tmp_path / "run", f"data.val={other}")


def test_a_long_record_is_whole_by_default_and_packed_text_keeps_its_window(llama, tmp_path):  # noqa: F811
    source = write_records(tmp_path / "a.jsonl", [{"text": "a" * 1500}])
    assert data_of(source, model={"hf": llama}).train.lengths[0] > 1500
    assert data_of(source | {"pack": True}, model={"hf": llama}).train.tokens_per_sample == 1024


def test_an_earlier_releases_reference_is_not_quantized(qlora, llama, tmp_path):  # noqa: F811
    model, gaps = {"hf": llama, "init_from": str(qlora[0].folder)}, []
    config = configure(write_records(tmp_path / "a.jsonl", RECORDS["dpo"]), model=model)
    (file := tmp_path / "config.yaml").write_text(
        re.sub(r".*quantize_reference.*\n", "", dump_config(config))
    )
    for each in config, read_run_config(file):
        data = build_data(each)
        module = build_model(each, data).module.eval()
        data.task.precompute(lambda module=module: module, torch.device("cpu"))
        gaps.append(abs(data.task.loss(module, whole_batch(data.train), 4, False).scalars["reward_margin"]))
    assert gaps[1] < 1e-5 < gaps[0]

"""An export has the head for multi-token prediction that its config promises."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mpt.models.hf_export import export_pretrained
from tests.support import families, fine_tunes

pytest.importorskip("transformers")

HEAD = {"mtp.fc.weight": torch.randn(64, 128), "mtp.layers.0.mlp.up_proj.weight": torch.randn(64, 64)}


def head_of(folder):
    stored = load_file(folder / "model.safetensors")
    layers = json.loads((folder / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"]
    return layers, {name: tensor for name, tensor in stored.items() if "mtp" in name}


def test_the_head_is_carried_over_or_no_longer_promised(pool, tmp_path):
    base = Path(families.save_family("qwen3.5", tmp_path / "base"))
    config = json.loads((base / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (base / "config.json").write_text(json.dumps(config))
    save_file(load_file(base / "model.safetensors") | HEAD, base / "model.safetensors", {"format": "pt"})
    records = [{"text": f"line {number}"} for number in range(24)]
    job = fine_tunes.records_job(tmp_path, {"hf": str(base), "lora": {"rank": 2}}, records, records[:2])
    run = pool.train(job, tmp_path / "run")
    shutil.rmtree(base)

    layers, head = head_of(Path(fine_tunes.export(run, tmp_path / "merged", merge=True)))
    assert layers == 1
    torch.testing.assert_close(head, HEAD, atol=0, rtol=0)
    export_pretrained(run.folder, run.weights(), tmp_path / "without", None, True, with_mtp=False)
    assert head_of(tmp_path / "without") == (0, {})
    fine_tunes.export(run, tmp_path / "adapter")
    assert not list((tmp_path / "adapter").glob("mtp*"))

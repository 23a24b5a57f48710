"""A Hugging Face run as a folder that `from_pretrained` loads."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

from mpt.checkpoint.export import cast_weights
from mpt.data.pretrained import require_extra
from mpt.errors import InputError
from mpt.models.hf import quietly
from mpt.models.restore import restore_hf
from mpt.models.spec import ORIGIN, read_origin
from mpt.runs.folder import RunFolder

MODEL_FILES = ("config.json", "generation_config.json")
ADAPTER_CONFIG = "adapter_config.json"


def export_pretrained(
    run_dir: Path, weights: dict[str, Tensor], out: Path, dtype: torch.dtype | None, merge: bool
) -> None:
    """Write `weights` and the tokenizer to `out`. A LoRA run gives its adapter, unless merged."""
    require_extra("transformers", "exporting a Hugging Face model")
    run = RunFolder(run_dir)
    origin = read_origin(run)
    if merge and not origin["lora"]:
        raise InputError(f"{run_dir} trained no adapter, so there is nothing to merge.")
    with quietly():
        model = restore_hf(run, weights)
        if merge:
            model = model.merge_and_unload()
        if dtype == torch.float16:
            cast_weights(model.state_dict(), dtype)  # refuses values that fp16 cannot hold
        adapter = origin["lora"] and not merge
        options = {"save_embedding_layers": False} if adapter else {}
        model.to(dtype or torch.float32).save_pretrained(str(out), **options)
    for file in run.pretrained.iterdir():
        if file.name == "generation_config.json" and not adapter:
            shutil.copyfile(file, out / file.name)
        elif file.name not in (*MODEL_FILES, ADAPTER_CONFIG, ORIGIN):
            (shutil.copytree if file.is_dir() else shutil.copyfile)(file, out / file.name)

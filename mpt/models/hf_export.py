"""A Hugging Face run as a folder that `from_pretrained` loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.export import cast_weights
from mpt.checkpoint.tensors import read_tensors
from mpt.data.pretrained import Pretrained, require_extra
from mpt.errors import InputError
from mpt.models.hf import ORIGIN, auto_class, quietly
from mpt.runs.folder import RunFolder

MODEL_FILES = ("config.json", "generation_config.json")
ADAPTER_CONFIG = "adapter_config.json"


def export_pretrained(
    run_dir: Path, weights: dict[str, Tensor], out: Path, dtype: torch.dtype | None, merge: bool
) -> None:
    """Write `weights` and the tokenizer to `out`. A LoRA run gives its adapter, unless merged."""
    require_extra("transformers", "exporting a Hugging Face model")
    assets = RunFolder(run_dir).pretrained
    if not (assets / ORIGIN).is_file():
        raise InputError(f"{run_dir} is not a run of model.hf: it has no {assets.name}/{ORIGIN}.")
    origin = json.loads((assets / ORIGIN).read_bytes())
    if merge and not origin["lora"]:
        raise InputError(f"{run_dir} trained no adapter, so there is nothing to merge.")
    with quietly():
        model = _restore(RunFolder(run_dir), origin, weights)
        if merge:
            model = model.merge_and_unload()
        if dtype == torch.float16:
            cast_weights(model.state_dict(), dtype)  # refuses values that fp16 cannot hold
        adapter = origin["lora"] and not merge
        options = {"save_embedding_layers": False} if adapter else {}
        model.to(dtype or torch.float32).save_pretrained(str(out), **options)
    for file in assets.iterdir():
        if file.name == "generation_config.json" and not adapter:
            shutil.copyfile(file, out / file.name)
        elif file.name not in (*MODEL_FILES, ADAPTER_CONFIG, ORIGIN):
            (shutil.copytree if file.is_dir() else shutil.copyfile)(file, out / file.name)


def _restore(folder: RunFolder, origin: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    from transformers import AutoConfig

    assets, trust = folder.pretrained, origin["trust_remote_code"]
    config = AutoConfig.from_pretrained(assets, trust_remote_code=trust)
    config.name_or_path = origin["hf"]
    from_hub = origin["lora"] and not folder.frozen.is_file()
    if from_hub:
        base = Pretrained.find(origin["hf"], origin["revision"], trust)
        with base.loading("weights"):
            model = auto_class(origin["task"]).from_pretrained(
                base.name, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, **base.options
            )
    else:
        model = auto_class(origin["task"]).from_config(config, dtype=torch.float32, trust_remote_code=trust)
    if origin["lora"]:
        require_extra("peft", "exporting an adapter")
        import peft

        settings = peft.LoraConfig.from_pretrained(str(assets))
        model = peft.get_peft_model(model, settings, revision=origin["revision"])
        weights = weights if from_hub else read_tensors(folder.frozen) | weights
    _load(model, weights, whole=not from_hub)
    return model


def _load(model: Any, weights: dict[str, Tensor], whole: bool) -> None:
    own = model.state_dict(keep_vars=True)
    given = {id(own[name]) for name in weights if name in own}
    missing = [name for name, t in own.items() if id(t) not in given and (whole or t.requires_grad)]
    if wrong := missing + [name for name in weights if name not in own]:
        raise InputError(
            f"the run's weights do not fit its model: {wrong[0]} is {'missing' if missing else 'unknown'}. "
            "Export with the versions of transformers and peft that trained it."
        )
    model.load_state_dict(weights, strict=False)

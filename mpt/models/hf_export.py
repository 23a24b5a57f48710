"""A Hugging Face run as a folder that `from_pretrained` loads."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.export import cast_weights
from mpt.config import load_config
from mpt.data.pretrained import Pretrained, quietly
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.merge import merge_adapter
from mpt.models.restore import restore_model
from mpt.models.spec import ORIGIN, read_origin
from mpt.models.stop_tokens import known_stop_ids, stop_ids
from mpt.runs.folder import RunFolder

MODEL_FILES = ("config.json", "generation_config.json")
ADAPTER_CONFIG = "adapter_config.json"
MOST_NAMES_SHOWN = 50
_IDLE_ARGUMENTS = re.compile(r"drop|dtype|label|attn_implementation|use_cache")  # after training, that is
_QUANTIZED_BASES = {
    kind: f"The adapter was trained on a base in {kind}. For the same outputs, load that base with "
    f"quantization_config=BitsAndBytesConfig({arguments}), or export with --merge."
    for kind, arguments in (
        ("nf4", 'load_in_4bit=True, bnb_4bit_quant_type="nf4"'),
        ("int8", "load_in_8bit=True"),
    )
}


def export_pretrained(
    run_dir: Path, weights: dict[str, Tensor], out: Path, dtype: torch.dtype | None, merge: bool
) -> list[str]:
    """Write `weights` and the tokenizer to `out`. A LoRA run gives its adapter, unless merged.

    Returns what the user must know to use it.
    """
    require("transformers", "hf", "exporting a Hugging Face model")
    run = RunFolder(run_dir)
    origin = read_origin(run)
    if merge and not origin.get("lora"):
        raise InputError(f"{run_dir} trained no adapter, so there is nothing to merge.")
    if merge and not (run.pretrained / "config.json").is_file():
        raise InputError(
            "this is no transformers model, so --merge writes its state_dict. Name a .safetensors file."
        )
    with quietly():
        model = restore_model(run, weights)
        if merge:
            model = merge_adapter(model)
        if dtype == torch.float16:
            cast_weights(model.state_dict(), dtype)  # refuses values that fp16 cannot hold
        adapter = origin.get("lora") and not merge
        options = {"save_embedding_layers": False} if adapter else {}
        model.to(dtype or torch.float32).save_pretrained(str(out), **options)
    for file in out.glob("*.safetensors"):  # safetensors makes files that only their owner can read
        shutil.copymode(out / (ADAPTER_CONFIG if adapter else "config.json"), file)
    for file in run.pretrained.iterdir():
        if file.name not in (*MODEL_FILES, ADAPTER_CONFIG, ORIGIN):
            (shutil.copytree if file.is_dir() else shutil.copyfile)(file, out / file.name)
    remarks = [_QUANTIZED_BASES[origin["quantize"]]] if adapter and origin.get("quantize") else []
    if adapter and origin.get("task", "").endswith("classification"):
        remarks.append(_head_remark(model.config))
    if adapter and origin.get("hf"):
        remarks += _argument_remarks(load_config(run.config).model.args)
    if not (run.pretrained / "generation_config.json").is_file():
        return remarks
    added = _save_stop_tokens(
        model.generation_config,
        Pretrained(str(run.pretrained), None, origin.get("trust_remote_code", False)),
        out,
    )
    if not (adapter and added):
        return remarks
    return [
        *remarks,
        f"The adapter was taught to stop at {' and '.join(added)}, where its base model goes on. Pass "
        f"generate() eos_token_id={model.generation_config.eos_token_id}, or export with --merge.",
    ]


def _argument_remarks(args: dict[str, Any]) -> list[str]:
    """An adapter keeps none of `model.args`, and some of them change what its base model computes."""
    changed = ", ".join(f"{key}={value!r}" for key, value in args.items() if not _IDLE_ARGUMENTS.search(key))
    return [f"To load this adapter, pass from_pretrained {changed}, as the run did."] if changed else []


def _head_remark(config: Any) -> str:
    """from_pretrained gives an adapter its base model's config, which knows nothing of the new classes."""
    names = config.id2label
    classes = f"id2label={names}" if len(names) <= MOST_NAMES_SHOWN else f"num_labels={len(names)}"
    pad_id = getattr(config, "pad_token_id", None)
    padding = "" if pad_id is None else f", pad_token_id={pad_id}"
    return (
        f"To load this adapter, pass from_pretrained {classes}{padding}, ignore_mismatched_sizes=True. "
        "An export with --merge needs no arguments."
    )


def _save_stop_tokens(generation_config: Any, saved: Pretrained, out: Path) -> list[str]:
    """Write settings under which `generate` stops where the run taught it. Returns the tokens added."""
    known, added = known_stop_ids(generation_config), []
    with contextlib.suppress(InputError):  # a user who tokenizes may have no tokenizer
        ids = stop_ids(generation_config, saved.tokenizer)
        if added := saved.tokenizer.convert_ids_to_tokens([index for index in ids if index not in known]):
            generation_config.eos_token_id = ids
    generation_config.save_pretrained(str(out))
    return added

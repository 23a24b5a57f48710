"""A Hugging Face run as a folder that `from_pretrained` loads."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.tensors import read_tensors
from mpt.data.pretrained import ADAPTER_CONFIG, ORIGIN, Pretrained, quietly, read_origin
from mpt.devices.heap import free_large_blocks_at_once
from mpt.errors import InputError
from mpt.extras import require
from mpt.models.base_files import BASE_SETTINGS, CLASS_NAMES
from mpt.models.build import MERGED_FROM, meaningful_args
from mpt.models.lora import outermost
from mpt.models.merge import cast_lazily, lazy_weight, merge_lazily
from mpt.models.mtp import MTP_FILE, declare_no_head
from mpt.models.pooling import SETTINGS
from mpt.models.restore import RunModel
from mpt.models.shards import save_sharded
from mpt.models.stop_tokens import known_stop_ids, stop_ids
from mpt.runs.folder import RunFolder

MODEL_FILES = ("config.json", "generation_config.json")
_PASSED_ON = ("quantize", "quantized_experts", "unquantized", "args")  # to a run that trains the adapter on
MOST_NAMES_SHOWN = 50
QUANTIZED_EXPERTS = (
    "The adapter was trained on quantized experts, which transformers loads unquantized. "
    "Only an export with --merge gives the run's outputs."
)
QUANTIZED_BASES = {"nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4"', "int8": "load_in_8bit=True"}


def export_pretrained(
    run_dir: Path,
    weights: dict[str, Tensor],
    out: Path,
    dtype: torch.dtype | None,
    merge: bool,
    with_mtp: bool = True,
) -> list[str]:
    """Write `weights` and the tokenizer to `out`. A LoRA run gives its adapter, unless merged.

    Returns what the user must know to use it.
    """
    require("transformers", "hf", "exporting a Hugging Face model")
    free_large_blocks_at_once()
    run = RunFolder(run_dir)
    origin = read_origin(run)
    _refuse_impossible(run, origin, merge)
    adapter = bool(origin.get("lora")) and not merge
    with quietly():
        saved = RunModel.read(run, weights)
        if adapter:
            model = _save_adapter(saved, out, dtype or torch.float32)
        else:
            model, merged = merge_lazily(saved.mapped())
            if origin.get("quantize"):
                setattr(model.config, MERGED_FROM, origin["quantize"])
            file = run.pretrained / MTP_FILE
            mtp = read_tensors(file) if with_mtp and file.is_file() else {}
            unloaded = {name: lazy_weight(tensor) for name, tensor in mtp.items()}
            save_sharded(model, merged, out, dtype or torch.float32, unloaded)
            if not mtp:
                declare_no_head(model, out)
    for file in run.pretrained.iterdir():
        if file.name not in (*MODEL_FILES, ADAPTER_CONFIG, ORIGIN, MTP_FILE):
            (shutil.copytree if file.is_dir() else shutil.copyfile)(file, out / file.name)
    _save_input_settings(saved, out)
    if adapter and saved.spec.class_names:
        (out / CLASS_NAMES).write_text(json.dumps(saved.spec.class_names))
    if adapter and (settings := {key: origin[key] for key in _PASSED_ON if origin.get(key)}):
        (out / BASE_SETTINGS).write_text(json.dumps(settings, indent=2))
    added = []
    if (run.pretrained / "generation_config.json").is_file():
        files = Pretrained(str(run.pretrained), None, origin.get("trust_remote_code", False))
        added = _save_stop_tokens(model.generation_config, files, out)
    return _adapter_remarks(saved, origin, model, added) if adapter else []


def _save_adapter(saved: RunModel, out: Path, dtype: torch.dtype) -> Any:
    """Have peft save the adapter from a model that has no weights. Returns that model."""
    from peft import get_peft_model_state_dict

    model = saved.empty()
    frozen = read_tensors(saved.run.frozen) if saved.run.frozen.is_file() else {}
    trained = cast_lazily({name: lazy_weight(tensor) for name, tensor in saved.weights.items()}, dtype)
    state = model.state_dict() | frozen | {name: lazy.load() for name, lazy in trained.items()}
    options = {"state_dict": state, "save_embedding_layers": False}
    if missing := [
        name for name, held in get_peft_model_state_dict(model, **options).items() if held.is_meta
    ]:
        raise InputError(
            f"the run's weights do not fit its adapter: {missing[0]} is missing. "
            "Use the version of peft that the run was trained with."
        )
    model.save_pretrained(str(out), **options)
    settings = json.loads((out / ADAPTER_CONFIG).read_bytes())
    if whole := settings.get("modules_to_save"):  # peft cannot load a list with a head and its parts
        settings["modules_to_save"] = outermost(whole)
        (out / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))
    for file in out.glob("*.safetensors"):  # safetensors makes files that only their owner can read
        shutil.copymode(out / ADAPTER_CONFIG, file)
    return model


def _refuse_impossible(run: RunFolder, origin: dict[str, Any], merge: bool) -> None:
    if not run.pretrained.is_dir():
        raise InputError(f"{run.path} has no model for from_pretrained. Name a .safetensors file.")
    if merge and not origin.get("lora"):
        raise InputError(f"{run.path} trained no adapter, so there is nothing to merge.")
    if merge and not (run.pretrained / "config.json").is_file():
        raise InputError(
            "this is no transformers model, so --merge writes its state_dict. Name a .safetensors file."
        )
    if not merge and origin.get("base_changed"):
        raise InputError(
            f"this run's adapter does not work on {origin['hf']}, since the run began by replacing some of "
            "that model's weights. Export with --merge."
        )


def _save_input_settings(saved: RunModel, out: Path) -> None:
    """Make the export pad and cut a batch of texts as the run did."""
    if (length := saved.config.data.max_length) and (file := out / SETTINGS).is_file():
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"max_seq_length": length}, indent=2))
    if saved.pretrained is None or saved.spec.generates:
        return
    with contextlib.suppress(InputError):  # an image model has no tokenizer
        tokenizer = saved.pretrained.tokenizer
        # A decoder's classifier finds the last token by the config's padding, and counts positions from 0.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(saved.pretrained.pad_id) or tokenizer.pad_token
        side = "left" if saved.pretrained.pads_on_the_left(saved.config) else "right"
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side  # only these are saved
        tokenizer.model_max_length = length or tokenizer.model_max_length
        tokenizer.save_pretrained(str(out))


def _adapter_remarks(saved: RunModel, origin: dict[str, Any], model: Any, added: list[str]) -> list[str]:
    """An adapter is loaded with its base's own settings. Return what the user must pass in their place."""
    remarks, head = [], saved.spec.head
    if origin.get("quantized_experts"):
        remarks.append(QUANTIZED_EXPERTS)
    elif origin.get("quantize") and not origin.get("quantized_files"):
        remarks.append(
            f"The adapter was trained on a base in {origin['quantize']}. For the same outputs, load that "
            f"base with quantization_config=BitsAndBytesConfig({QUANTIZED_BASES[origin['quantize']]}), or "
            "export with --merge."
        )
    if saved.pretrained is not None and head is not None:
        if "id2label" in saved.spec.args or "num_labels" in saved.spec.args:
            remarks.append(_head_remark(model.config))
        if args := meaningful_args(origin.get("args", {}) | saved.config.model.args, model):
            changed = ", ".join(f"{key}={value!r}" for key, value in args.items())
            remarks.append(f"To load this adapter, pass from_pretrained {changed}, as the run did.")
        if (whole := saved.pretrained.auto_class(head.auto_class)) != head.auto_class:
            remarks.append(f"Load this adapter's base with {whole}, which gives the whole model.")
    if origin.get("new_tokens"):
        size = model.config.get_text_config().vocab_size
        remarks.append(
            f"The adapter has new tokens. Call resize_token_embeddings({size}) on its base before loading it."
        )
    if dropped := origin.get("dropped_settings"):
        remarks.append(
            f"The base's settings for generate ({', '.join(dropped)}) would overrule the training. Set the "
            "model's generation_config to GenerationConfig.from_pretrained of this folder, or export with "
            "--merge."
        )
    if added:
        remarks.append(
            f"The adapter was taught to stop at {' and '.join(added)}, where its base model goes on. Pass "
            f"generate() eos_token_id={model.generation_config.eos_token_id}, or export with --merge."
        )
    return remarks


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

"""What an export writes, and whether it may. No torch, so that a refusal comes at once."""

import json
from pathlib import Path

from mpt.checkpoint.atomic_folder import DRAFT
from mpt.config import ModelConfig
from mpt.errors import InputError
from mpt.runs.folder import RunFolder

_FORMATS = {".gguf": "gguf"}
_FORMATS |= {".safetensors": "safetensors", ".pt": "state-dict", ".pth": "state-dict", ".bin": "state-dict"}
# A name like these asks for a file, and must not become a folder.
_UNWRITTEN = (".ggml", ".onnx", ".tflite", ".h5", ".npz", ".zip", ".tar", ".gz")


def modelfile_of(gguf: Path) -> Path:
    return gguf.with_suffix(".Modelfile")


def choose_format(out: Path, requested: str | None, model: ModelConfig, merge: bool, run: RunFolder) -> str:
    """`safetensors`, `state-dict`, `gguf`, or `pretrained`: a folder for `from_pretrained`."""
    if out.suffix.lower() in _UNWRITTEN:
        raise InputError(
            f"mpt cannot write {out.suffix} files. Export a folder or a .safetensors file, and convert that."
        )
    by_suffix = _FORMATS.get(out.suffix.lower())
    if requested and by_suffix and requested != by_suffix:
        raise InputError(
            f"{out.name} is named as a {by_suffix} file, but --format is {requested}; change one"
        )
    chosen = requested or by_suffix or ("pretrained" if model.hf or run.pretrained.is_dir() else None)
    if chosen is None:
        raise InputError(f"cannot tell the format of {out}; end it in .safetensors or .pt, or give --format")
    if merge and model.lora is None and not run.adapter_config.is_file():
        raise InputError("--merge folds in a LoRA adapter, and this run has none. Leave out --merge.")
    if chosen == "gguf" and not is_causal_lm(run):
        raise InputError(
            f"mpt writes GGUF only for a causal language model of transformers, and {run.path} trained none. "
            "Export a folder or a .safetensors file."
        )
    if merge and model.hf and chosen not in ("pretrained", "gguf"):
        raise InputError(f"--merge writes a folder for from_pretrained; name one, such as {out.stem}")
    return chosen


def is_causal_lm(run: RunFolder) -> bool:
    """Return whether a run trained a model of transformers that continues text, and has its tokenizer."""
    needed = ("generation_config.json", "tokenizer_config.json")
    if not all((run.pretrained / name).is_file() for name in needed):
        return False
    return not json.loads((run.pretrained / "config.json").read_bytes()).get("is_encoder_decoder")


def refuse_overwrite(run: RunFolder, out: Path, chosen: str, force: bool) -> None:
    """Only a file is ever replaced, only if forced, and never one of the run's own."""
    own = (run.model, run.ema, run.frozen, run.config, run.checkpoints, run.pretrained)
    if any(out.resolve().is_relative_to(path.resolve()) for path in own):
        raise InputError(f"{out} belongs to the run. Export to another place.")
    if chosen == "gguf":
        refuse_overwrite(run, modelfile_of(out), "modelfile", force)
    if not out.exists():
        return
    if chosen == "pretrained":
        if not out.is_dir() or any(entry.name != DRAFT for entry in out.iterdir()):
            why = ", as --force replaces only files" if force else ""
            raise InputError(f"{out} exists. Name a new or empty folder{why}.")
    elif not out.is_file():
        raise InputError(f"{out} exists and is not a file. Name a file.")
    elif not force:
        raise InputError(f"{out} exists. Choose another name, or replace it with --force.")

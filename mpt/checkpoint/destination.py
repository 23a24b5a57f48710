"""What an export writes, and whether it may. No torch, so that a refusal comes at once."""

from pathlib import Path

from mpt.checkpoint.atomic_folder import DRAFT
from mpt.config import ModelConfig
from mpt.errors import InputError
from mpt.runs.folder import RunFolder

_FORMATS = {".safetensors": "safetensors", ".pt": "state-dict", ".pth": "state-dict", ".bin": "state-dict"}
# A name like these asks for a file, and must not become a folder. Each has any advice on converting.
_UNWRITTEN = {".gguf": " with llama.cpp's convert_hf_to_gguf.py, after --merge for a LoRA run"}
_UNWRITTEN |= dict.fromkeys((".ggml", ".onnx", ".tflite", ".h5", ".npz", ".zip", ".tar", ".gz"), "")


def choose_format(out: Path, requested: str | None, model: ModelConfig, merge: bool, run: RunFolder) -> str:
    """`safetensors`, `state-dict`, or `pretrained`: a folder for `from_pretrained`."""
    if out.suffix.lower() in _UNWRITTEN:
        raise InputError(
            f"mpt cannot write {out.suffix} files. Export a folder or a .safetensors file, and convert "
            f"that{_UNWRITTEN[out.suffix.lower()]}."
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
    if merge and model.hf and chosen != "pretrained":
        raise InputError(f"--merge writes a folder for from_pretrained; name one, such as {out.stem}")
    return chosen


def refuse_overwrite(run: RunFolder, out: Path, chosen: str, force: bool) -> None:
    """Only a file is ever replaced, only if forced, and never one of the run's own."""
    own = (run.model, run.ema, run.frozen, run.config, run.checkpoints, run.pretrained)
    if any(out.resolve().is_relative_to(path.resolve()) for path in own):
        raise InputError(f"{out} belongs to the run. Export to another place.")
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

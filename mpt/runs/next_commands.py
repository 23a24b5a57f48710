"""The commands that a user would try next on a finished run, or on its export."""

import contextlib
import json
import re
import shlex
from pathlib import Path

from mpt.runs.run import Run

EXAMPLE = "example.py"  # in an exported folder: the snippet of its model card


def next_commands(run: Run) -> list[str]:
    """One that uses the model and one that exports it, each ready to be pasted."""
    if run.status != "completed" or not run.folder.model.is_file():
        return []
    folder = str(run.folder.path)
    source = run.setting("data.val") or run.setting("data.train", {})
    file = (source[0] if isinstance(source, list) else source).get("path")
    commands = []
    if _continues_text(run):
        commands.append(["chat", folder])
    elif file and run.setting("step") is None:
        commands.append(["predict", folder, file, "--out", "predictions.csv"])
    elif run.validations:
        commands.append(["eval", folder])
    out = f"{run.name}-model" if run.folder.pretrained.is_dir() else f"{run.name}.safetensors"
    adapted = run.setting("model.lora") is not None or run.folder.adapter_config.is_file()
    commands.append(["export", folder, out, *(["--merge"] if adapted else [])])
    return [shlex.join(["mpt", *command]) for command in commands]


def commands_after_export(out: Path, file_format: str) -> list[tuple[str, str]]:
    """Return the commands that upload an export and run it, each with a word for what it does."""
    if file_format not in ("gguf", "pretrained"):
        return []
    name = re.sub(r"[^a-z0-9]+", "-", (out.stem if file_format == "gguf" else out.resolve().name).lower())
    name, path = name.strip("-") or "model", f"./{out}" if str(out).startswith("-") else str(out)
    upload = ("Upload:", shlex.join(["hf", "upload", name, path, "--private"]))
    if file_format == "gguf":
        create = shlex.join(["ollama", "create", name, "-f", str(out.with_suffix(".Modelfile"))])
        llama = shlex.join(["llama-cli", "-m", path])
        return [upload, ("Run:", llama), ("Ollama:", f"{create} && ollama run {name}")]
    upload = ("Upload:", shlex.join(["hf", "upload", name, path, ".", "--private"]))
    run = ("Run:", f"cd {shlex.quote(path)} && python {EXAMPLE}")
    return [upload, run] if (out / EXAMPLE).is_file() else [upload]


def _continues_text(run: Run) -> bool:
    """Return whether the model is a causal language model. One without a Hugging Face head reads bytes."""
    with contextlib.suppress(OSError, ValueError):
        spec = json.loads(run.folder.model_spec.read_bytes())
        return "CAUSAL_LM" in spec["head"] if spec.get("head") else spec.get("trained_on") is not None
    return False

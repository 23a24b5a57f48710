"""The commands that a user would try next on a finished run."""

import contextlib
import json
import shlex

from mpt.runs.run import Run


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


def _continues_text(run: Run) -> bool:
    """Return whether the model is a causal language model. One without a Hugging Face head reads bytes."""
    with contextlib.suppress(OSError, ValueError):
        spec = json.loads(run.folder.model_spec.read_bytes())
        return "CAUSAL_LM" in spec["head"] if spec.get("head") else spec.get("trained_on") is not None
    return False

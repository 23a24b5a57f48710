"""The commands that a user would try next on a finished run."""

import contextlib
import json
import shlex
from typing import Any

from mpt.runs.run import Run


def next_commands(run: Run) -> list[str]:
    """One that uses the model and one that exports it, each ready to be pasted."""
    if run.status != "completed" or not run.folder.model.is_file():
        return []
    folder = str(run.folder.path)
    file = run.setting("data.val.path") or run.setting("data.train.path")
    commands = []
    if _task(run) in ("causal-lm", "dpo"):
        commands.append(["chat", folder])
    elif file and run.setting("step") is None:
        commands.append(["predict", folder, file, "--out", "predictions.csv"])
    elif run.validations:
        commands.append(["eval", folder])
    out = f"{run.name}-model" if run.folder.pretrained.is_dir() else f"{run.name}.safetensors"
    commands.append(["export", folder, out, *(["--merge"] if run.setting("model.lora") is not None else [])])
    return [shlex.join(["mpt", *command]) for command in commands]


def _task(run: Run) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(run.folder.model_spec.read_bytes()).get("task")

"""What must match between hosts, and between a checkpoint and the run that resumes it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from mpt.config import Config
from mpt.config.compare import differences, portable
from mpt.engine.weights import frozen_weights, saved_tensors
from mpt.errors import InputError
from mpt.models.migration import unpacked_shapes
from mpt.runs.events import Note
from mpt.tasks.build import Data
from mpt.training.state import validates_on_other_data

# The cursor counts batches of one order, and the optimizer's state belongs to one algorithm.
_FIXED_KEYS = (
    "seed",
    "train.batch_size",
    "data.shuffle",
    "data.drop_last",
    "optimizer.name",
    "optimizer.target",
)
# These give the saved weights their meaning, and the run's description of its model is written once.
_MODEL_KEYS = re.compile(
    r"config\.(model\.(hf|name|revision|quantize(_experts)?|new_tokens|lora(?!\.dropout))|data\.image_size)\b"
)
# Those of a Hugging Face model's `args` that a resume may set anew.
_FREE_ARGS = re.compile(
    r"drop|dtype|_implementation|use_cache|use_kernels|^(token|cache_dir|local_files_only)$"
)
_MOST_SHOWN = 8


def identify(config: Config, data: Data, model: nn.Module, steps_per_epoch: int | None) -> dict[str, Any]:
    frozen = frozen_weights(model)
    return {
        "config": portable(config),
        "train samples": data.train.size,
        "steps an epoch": steps_per_epoch,
        "data": data.fingerprint,
        "model": {
            name: f"{'frozen ' if name in frozen else ''}{list(tensor.shape)}"
            for name, tensor in saved_tensors(model).items()
        },
    }


def check_hosts(identities: Sequence[Mapping[str, Any]]) -> None:
    for rank, identity in enumerate(identities):
        if found := differences(identities[0], identity):
            raise InputError(
                f"rank {rank} has another config, model or data than rank 0. Among hosts only "
                f"distributed.workers and paths may differ:\n{_listed(found, 'on rank 0', f'on rank {rank}')}"
            )


def check_resume(
    saved: Mapping[str, Any], identity: Mapping[str, Any], total_steps: int, other_images: bool = False
) -> list[Note]:
    """Refuse what the checkpoint cannot go on from, and say what else has changed."""
    shapes = unpacked_shapes(saved["identity"]["model"], identity["model"])
    found = differences(saved["identity"] | {"model": shapes}, identity)
    fixed = {
        key: pair
        for key, pair in found.items()
        if key in ("train samples", "steps an epoch")
        or key.startswith("model.")
        or key.removeprefix("config.") in _FIXED_KEYS
        or (_changes_model(key, pair[1], identity["config"]) and not _is_new_key(key, saved["identity"]))
    }
    if fixed:
        raise InputError(
            f"this run cannot resume with these changes:\n{_listed(fixed, 'in the checkpoint', 'now')}\n"
            "Undo them, or start a new run from its weights with model.init_from."
        )
    if total_steps < saved["step"]:
        raise InputError(
            f"the checkpoint is at step {saved['step']}, past the {total_steps} steps now asked for"
        )
    notes = []
    if other_images or any(key.startswith("data") for key in found):
        message = "The data's content differs from what this run was trained on so far."
        if validates_on_other_data(saved["identity"], identity):
            message += " Earlier validations no longer count for the best checkpoint or for patience."
        notes.append(Note(severity="warning", code="data-changed", message=message, step=saved["step"]))
    if changed := [
        f"{key.removeprefix('config.')} from {_shown(old)} to {_shown(new)}"
        for key, (old, new) in found.items()
        if key.startswith("config.") and not _is_new_key(key, saved["identity"])
    ]:
        message = f"Resumed at step {saved['step']} with changes: {'; '.join(changed)}."
        notes.append(Note(severity="info", code="config-changed", message=message, step=saved["step"]))
    return notes


def _changes_model(key: str, now: Any, config: Mapping[str, Any]) -> bool:
    if _MODEL_KEYS.match(key):
        return True
    if config["model"]["hf"] is None:  # a model of the user's own is built from the latest config
        return False
    if (name := key.removeprefix("config.model.args.")) != key:
        # The run's config.json keeps a dropout that is no longer given.
        return not _FREE_ARGS.search(name) or (now is None and "drop" in name)
    return key == "config.model.freeze" or (key == "config.data.chat_template" and now is None)


def _is_new_key(key: str, saved: Mapping[str, Any]) -> bool:
    """Whether a config key came with a later release than the checkpoint, and so is no change."""
    for name in key.split("."):
        if name == "args" or name not in saved:
            return name not in saved
        saved = saved[name]
    return False


def _listed(found: Mapping[str, tuple[Any, Any]], first: str, second: str) -> str:
    lines = [
        f"  {key.removeprefix('config.')}: {'absent' if a is None else a} {first}, "
        f"{'absent' if b is None else b} {second}"
        for key, (a, b) in found.items()
    ]
    more = [f"  and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return "\n".join(lines[:_MOST_SHOWN] + more)


def _shown(value: object) -> object:
    return "null" if value is None else value

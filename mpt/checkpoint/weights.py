"""A run's weights, under the names of the user's own `state_dict`."""

import json
from pathlib import Path

import torch

from mpt.checkpoint import store
from mpt.checkpoint.manifest import MANIFEST, file_checksum, verify
from mpt.checkpoint.tensors import read_tensors
from mpt.errors import InputError
from mpt.runs.folder import RunFolder


def load_weights(run_or_file: Path, checkpoint: str = "final", ema: bool = False) -> dict[str, torch.Tensor]:
    """Read a safetensors file, a checkpoint's folder, or a run. A LoRA run gives its adapter alone.

    In a run, `checkpoint` is `final`, `best`, `latest`, a checkpoint's name or its step.
    """
    path = Path(run_or_file)
    if not path.exists():
        raise InputError(f"there is no file or run folder {path}")
    if path.is_file():
        return read_tensors(path)
    if (path / MANIFEST).is_file():
        verify(path)
        return _from_checkpoint(RunFolder(path.resolve().parent.parent), path, ema)
    run = RunFolder(path)
    if checkpoint != "final":
        return store.read_named(run.checkpoints, checkpoint, lambda found: _from_checkpoint(run, found, ema))
    if not run.model.is_file():
        saved = store.listed(run.checkpoints)
        advice = f"its newest checkpoint is {saved[-1]}" if saved else "it has no checkpoint either"
        raise InputError(f"{path} is not a finished run, as it has no {run.model.name}; {advice}")
    return _read(path, ema)


def read_extra_state(run: RunFolder, checkpoint: str = "final") -> dict[str, str]:
    """Read the model's state that is no tensor, as `mpt.engine.weights.extra_state` gave it."""
    if checkpoint != "final":
        return store.read_named(run.checkpoints, checkpoint, store.read_state).get("extra_state", {})
    return json.loads(run.extra_state.read_bytes()) if run.extra_state.is_file() else {}


def _from_checkpoint(run: RunFolder, path: Path, ema: bool) -> dict[str, torch.Tensor]:
    state, weights = store.read_state(path), _read(path, ema)
    if not state.get("frozen_sha256") or state["model_origin"]["adapter_only"]:
        return weights
    return read_frozen(run, state["frozen_sha256"]) | weights


def _read(folder: Path, ema: bool) -> dict[str, torch.Tensor]:
    path = folder / ("ema.safetensors" if ema else "model.safetensors")
    if ema and not path.is_file():
        raise InputError(f"{folder} has no moving average; a run keeps one when its config sets `ema`")
    return read_tensors(path)


def read_frozen(run: RunFolder, checksum: str) -> dict[str, torch.Tensor]:
    """The frozen weights that a checkpoint leaves out, if they are the ones that it was made with."""
    if not run.frozen.is_file() or file_checksum(run.frozen) != checksum:
        fault = "does not match its checksum" if run.frozen.is_file() else "is missing"
        raise InputError(f"{run.frozen} holds this run's frozen weights, and {fault}; restore it from a copy")
    return read_tensors(run.frozen)

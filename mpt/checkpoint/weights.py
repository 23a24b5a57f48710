"""A run's weights, under the names of the user's own `state_dict`."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch

from mpt.checkpoint import store
from mpt.checkpoint.manifest import MANIFEST, verify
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
        return _from_checkpoint(run, store.named(run.checkpoints, checkpoint), ema)
    if not run.model.is_file():
        saved = store.listed(run.checkpoints)
        advice = f"its newest checkpoint is {saved[-1]}" if saved else "it has no checkpoint either"
        raise InputError(f"{path} is not a finished run, as it has no {run.model.name}; {advice}")
    return _with_frozen(run, _read(path, ema), _model_origin(run))


def _from_checkpoint(run: RunFolder, path: Path, ema: bool) -> dict[str, torch.Tensor]:
    return _with_frozen(run, _read(path, ema), store.read_state(path).get("model_origin", {}))


def _read(folder: Path, ema: bool) -> dict[str, torch.Tensor]:
    path = folder / ("ema.safetensors" if ema else "model.safetensors")
    if ema and not path.is_file():
        raise InputError(f"{folder} has no moving average; a run keeps one when its config sets `ema`")
    return read_tensors(path)


def _with_frozen(
    run: RunFolder, weights: dict[str, torch.Tensor], origin: dict[str, Any]
) -> dict[str, torch.Tensor]:
    if origin.get("adapter_only") or not run.frozen.is_file():
        return weights
    return read_tensors(run.frozen) | weights


def _model_origin(run: RunFolder) -> dict[str, Any]:
    with contextlib.suppress(OSError), run.worker_events.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # a killed run leaves a torn line
                event = json.loads(line)
                if event.get("event") == "started":
                    return dict(event.get("model_origin", {}))
    return {}

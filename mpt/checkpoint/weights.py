"""A run's weights, under the names of the user's own `state_dict`."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from mpt.checkpoint import store
from mpt.checkpoint.manifest import MANIFEST, Damaged, file_checksum, verify
from mpt.checkpoint.tensors import matches_seal, read_header, read_tensors
from mpt.errors import InputError
from mpt.runs.folder import RunFolder

FROZEN_CHECKSUM = "frozen_sha256"  # in a checkpoint's state, and in the metadata of the final weights

Stamp = tuple[object, ...]  # a file as it was at one time, and the checksum that it matched
_whole: set[Stamp] = set()


class FrozenFile(NamedTuple):
    """The file in which a run keeps its frozen weights."""

    sha256: str | None  # None for a run without one
    is_apart: bool  # the final weights leave it out, as an adapter's do


def load_weights(
    run_or_file: Path, checkpoint: str = "final", ema: bool = False, with_base: bool = True
) -> dict[str, torch.Tensor]:
    """Read a safetensors file, a checkpoint's folder, or a run. A LoRA run gives its adapter alone.

    In a run, `checkpoint` is `final`, `best`, `latest`, a checkpoint's name or its step.
    `with_base` says that an adapter will be put on its run's frozen weights, so those are checked too.
    """
    path = Path(run_or_file)
    if not path.exists():
        raise InputError(f"there is no file or run folder {path}")
    if path.is_file():
        return _from_file(path, with_base)
    is_checkpoint = (path / MANIFEST).is_file()
    run = RunFolder(path.resolve().parent.parent if is_checkpoint else path)
    if with_base:
        _verify_base(run)
    if is_checkpoint:
        verify(path)
        return _from_checkpoint(run, path, ema)
    if checkpoint != "final":
        return store.read_named(run.checkpoints, checkpoint, lambda found: _from_checkpoint(run, found, ema))
    if not run.model.is_file():
        saved = store.listed(run.checkpoints)
        advice = f"its newest checkpoint is {saved[-1]}" if saved else "it has no checkpoint either"
        raise InputError(f"{path} is not a finished run, as it has no {run.model.name}; {advice}")
    _verify_final(run, run.ema if ema else run.model)
    return _read(path, ema)


def verify_once(run: RunFolder, checkpoint: str, ema: bool) -> frozenset[Stamp]:
    """Check the final and frozen weights as `load_weights` would. Other processes may `trust` the result."""
    _verify_base(run)
    if checkpoint == "final":
        _verify_final(run, run.ema if ema else run.model)
    elif not run.adapter_config.is_file() and (checksum := _frozen_checksum(run)):
        _verify_frozen(run, checksum)
    return frozenset(_whole)


def trust(stamps: Iterable[Stamp]) -> None:
    """Spare this process the reading of files that another has checked, while they stay as they were."""
    _whole.update(stamps)


def read_extra_state(run: RunFolder, checkpoint: str = "final") -> dict[str, str]:
    """Read the model's state that is no tensor, as `mpt.engine.weights.extra_state` gave it."""
    if checkpoint != "final":
        return store.read_named(run.checkpoints, checkpoint, store.read_state).get("extra_state", {})
    return json.loads(run.extra_state.read_bytes()) if run.extra_state.is_file() else {}


def _from_file(path: Path, with_base: bool) -> dict[str, torch.Tensor]:
    """Read a file, and check it against its own checksum or its checkpoint's, if it has one."""
    tensors, folder = read_tensors(path), path.resolve().parent
    run = RunFolder(folder.parent.parent)
    if folder.parent == run.checkpoints and (manifest := store.manifests(run.checkpoints).get(folder)):
        if not _is_whole(path, manifest.files.get(path.name, {}).get("sha256")):
            raise Damaged(folder, f"{path.name} does not match its checksum")
    else:
        _verify_final(run := RunFolder(folder), path)
    if with_base:
        _verify_base(run)
    return tensors


def _from_checkpoint(run: RunFolder, path: Path, ema: bool) -> dict[str, torch.Tensor]:
    state, weights = store.read_state(path), _read(path, ema)
    if not state.get(FROZEN_CHECKSUM) or state["model_origin"]["adapter_only"]:
        return weights
    return read_frozen(run, state[FROZEN_CHECKSUM]) | weights


def _read(folder: Path, ema: bool) -> dict[str, torch.Tensor]:
    path = folder / ("ema.safetensors" if ema else "model.safetensors")
    if ema and not path.is_file():
        raise InputError(f"{folder} has no moving average; a run keeps one when its config sets `ema`")
    return read_tensors(path)


def read_frozen(run: RunFolder, checksum: str) -> dict[str, torch.Tensor]:
    """The frozen weights that a checkpoint leaves out, if they are the ones that it was made with."""
    _verify_frozen(run, checksum)
    return read_tensors(run.frozen)


def _verify_frozen(run: RunFolder, checksum: str) -> None:
    if not run.frozen.is_file() or not _is_whole(run.frozen, checksum):
        fault = "does not match its checksum" if run.frozen.is_file() else "is missing"
        raise InputError(f"{run.frozen} holds this run's frozen weights, and {fault}; restore it from a copy")


def _verify_base(run: RunFolder) -> None:
    if run.adapter_config.is_file() and run.frozen.is_file() and (checksum := _frozen_checksum(run)):
        _verify_frozen(run, checksum)


def _frozen_checksum(run: RunFolder) -> str | None:
    """Any checkpoint tells, as a run writes its frozen weights once. So do the final weights."""
    for path in reversed(store.listed(run.checkpoints)):
        with contextlib.suppress(Damaged):
            return store.read_state(path).get(FROZEN_CHECKSUM)
    return read_header(run.model)[1].get(FROZEN_CHECKSUM) if run.model.is_file() else None


def _verify_final(run: RunFolder, path: Path) -> None:
    if path.is_file() and not _is_whole(path, None):
        advice = "Restore it from a copy"
        if saved := store.listed(run.checkpoints):
            advice += f", or take a checkpoint, as with --checkpoint latest or model.init_from={saved[-1]}"
        raise InputError(f"{path} is damaged: it does not match its checksum. {advice}")


def _is_whole(path: Path, checksum: str | None) -> bool:
    """Whether a file matches `checksum`, or else its own. It is read for that once, unless it changes."""
    try:
        stat = path.stat()
        stamp = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns, checksum)
        if stamp not in _whole and (file_checksum(path) == checksum if checksum else matches_seal(path)):
            _whole.add(stamp)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return stamp in _whole

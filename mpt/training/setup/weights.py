"""The weights that every worker starts from."""

import zlib
from typing import Any

import torch
from torch import nn

from mpt.checkpoint.manifest import file_checksum
from mpt.checkpoint.tensors import LazyTensor, read_tensors, write_tensors
from mpt.checkpoint.weights import read_frozen
from mpt.config import Config
from mpt.devices.local import device_for
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.group import Group
from mpt.engine.weights import (
    extra_state,
    extra_state_entries,
    frozen_weights,
    load_extra_state,
    saved_tensors,
)
from mpt.errors import InputError
from mpt.models.mapped import in_pieces, same_values
from mpt.models.migration import without_packed
from mpt.models.spec import SavedModel
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.tasks.build import BuiltModel
from mpt.worker.job import Job, WorkerSpec


def check_dtypes(model: nn.Module) -> list[Note]:
    """Refuse, or warn of, trainable weights that fp32 masters cannot hold."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trainable.items():
        if parameter.is_complex():
            raise InputError(
                f"model: {name} is complex, and master weights are fp32. Keep it as "
                "torch.view_as_real(...), and call torch.view_as_complex on it in forward"
            )
    doubles = sum(parameter.dtype == torch.float64 for parameter in trainable.values())
    message = f"{doubles} float64 weights are trained in fp32, the widest precision that mpt has."
    return [Note(severity="warning", code="float64", message=message)] if doubles else []


def saved_model(job: Job, state: dict[str, Any] | None) -> SavedModel | None:
    """Return what is kept of the model of a run that resumes from a checkpoint with this `state`."""
    if state is None:
        return None
    if job.checkpoint is None:
        return SavedModel(state["model_origin"])
    run = RunFolder(job.run_dir)
    if state["frozen_sha256"] and not run.frozen.is_file():
        read_frozen(run, state["frozen_sha256"])  # raises
    return SavedModel(state["model_origin"], run, job.checkpoint)


def loads_as_stored(config: Config, spec: WorkerSpec, group: Group) -> bool:
    """Whether `model.hf` is loaded in the type of its files. It is, if that saves any worker memory.

    transformers then only maps the files, and each tensor is read when it is put where it will stay.
    """
    section, device = config.model, device_for(spec.device)
    has_half = bool(device.native_halves())
    may_be_half = has_half if spec.precision == "auto" else spec.precision != "fp32"
    gains = not device.is_host or (may_be_half and bool(section.lora or section.freeze))
    gains |= section.quantize is not None or spec.memory_bytes is not None
    return section.hf is not None and "dtype" not in section.args and any(group.gather(gains))


def load_initial_weights(
    job: Job, group: Group, built: BuiltModel, checkpoint: CheckpointReader | None, sharded: bool
) -> str | None:
    """Give every worker rank 0's weights: its fresh ones, or those of the checkpoint.

    A model that is to be `sharded` has no fp32 masters yet, and takes the checkpoint's once it has.
    Returns the checksum of the file of frozen weights, on rank 0 and where there is one.
    """
    module, folder = built.module, RunFolder(job.run_dir)
    frozen = frozen_weights(module)
    from_hub = built.pinned and built.adapter_only  # fetched by revision, so neither saved nor sent
    if checkpoint:
        from_hub = built.adapter_only and not checkpoint.state["frozen_sha256"]
    checksum = None
    if group.rank == 0 and job.checkpoint and checkpoint:
        checksum = checkpoint.state["frozen_sha256"]
        stored = without_packed(folder, read_frozen(folder, checksum)) if checksum else {}
        stored = {name: t for name, t in stored.items() if not same_values(frozen[name], t)}
        saved = without_packed(folder, read_tensors(job.checkpoint / "model.safetensors"))
        later = {name for name, weight in module.named_parameters() if sharded and weight.requires_grad}
        module.load_state_dict(stored | {n: t for n, t in saved.items() if n not in later}, strict=False)
    elif group.rank == 0 and job.keep and not job.check:
        built.save_assets(job.run_dir)
        folder.frozen.unlink(missing_ok=True)  # of an attempt that ended before its first checkpoint
        if frozen and not from_hub:
            # Each is copied first, since a file's pages are released only after torch has read them.
            copies = {name: LazyTensor(t.shape, t.dtype, t.detach().clone) for name, t in frozen.items()}
            write_tensors(folder.frozen, copies)
            checksum = file_checksum(folder.frozen)
    tensors = saved_tensors(module)
    unique = dict({id(t): (n, t) for n, t in tensors.items()}.values())
    if group.size > 1:
        _share_differing({n: t for n, t in unique.items() if not (from_hub and n in frozen)}, group)
    if extra := [name for name in tensors if name.endswith("_extra_state")]:
        module.load_state_dict({name: tensors[name] for name in extra}, strict=False)
    if checkpoint:
        load_extra_state(module, checkpoint.state.get("extra_state", {}))
    return checksum


def _share_differing(tensors: dict[str, torch.Tensor], group: Group) -> None:
    """Send rank 0's values of the tensors that some worker has otherwise. Most come from the same files."""
    first, *others = group.gather([_checksum(tensor) for tensor in tensors.values()])
    for number, tensor in enumerate(tensors.values()):
        if any(other[number] != first[number] for other in others):
            received = tensor.detach().clone()
            group.broadcast_tensor(received)
            if not same_values(tensor, received):  # a write turns a mapped file into the worker's memory
                tensor.detach().copy_(received)


def _checksum(tensor: torch.Tensor) -> int:
    checksum = 0
    for piece in in_pieces(tensor):
        checksum = zlib.crc32(piece.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum


def unsaved_state(model: nn.Module) -> list[Note]:
    names = [name for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]
    saved = extra_state_entries(extra_state(model))
    names = [name for name in names if name not in saved]
    message = (
        f"The model's state {', '.join(names[:3])} is neither a tensor nor plain data, so it is not saved. "
        "Keep it in a buffer, or have get_extra_state return numbers, text, lists or dicts."
    )
    return [Note(severity="warning", code="unsaved-state", message=message)] if names else []

"""The weights that every worker starts from."""

import torch
from torch import nn

from mpt.checkpoint.manifest import file_checksum
from mpt.checkpoint.tensors import read_tensors, write_tensors
from mpt.checkpoint.weights import read_frozen
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.group import Group
from mpt.engine.weights import frozen_weights, saved_tensors
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.tasks.build import BuiltModel
from mpt.worker.job import Job


def widen_trainable(model: nn.Module) -> list[Note]:
    """Make the trainable weights fp32, as their masters will be."""
    doubles = 0
    for name, parameter in model.named_parameters():
        if parameter.is_complex() and parameter.requires_grad:
            raise InputError(
                f"model: {name} is complex, and master weights are fp32. Keep it as "
                "torch.view_as_real(...), and call torch.view_as_complex on it in forward"
            )
        if parameter.requires_grad and parameter.dtype != torch.float32:
            doubles += parameter.dtype == torch.float64
            parameter.data = parameter.data.float()
    for buffer in model.buffers():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = buffer.data.float()
    message = f"{doubles} float64 weights are trained in fp32, the widest precision that mpt has."
    return [Note(severity="warning", code="float64", message=message)] if doubles else []


def load_initial_weights(
    job: Job, group: Group, built: BuiltModel, checkpoint: CheckpointReader | None
) -> str | None:
    """Give every worker rank 0's weights: its fresh ones, or those of the checkpoint.

    Returns the checksum of the file of frozen weights, on rank 0 and where there is one.
    """
    module, folder = built.module, RunFolder(job.run_dir)
    frozen = frozen_weights(module)
    from_hub = built.pinned and built.adapter_only  # fetched by revision, so neither saved nor sent
    checksum = None
    if group.rank == 0 and job.checkpoint and checkpoint:
        checksum = checkpoint.state["frozen_sha256"]
        stored = read_frozen(folder, checksum) if checksum else {}
        module.load_state_dict(stored | read_tensors(job.checkpoint / "model.safetensors"), strict=False)
    elif group.rank == 0 and job.keep and not job.check:
        built.save_assets(job.run_dir)
        folder.frozen.unlink(missing_ok=True)  # of an attempt that ended before its first checkpoint
        if frozen and not from_hub:
            write_tensors(folder.frozen, {name: tensor.detach() for name, tensor in frozen.items()})
            checksum = file_checksum(folder.frozen)
    tensors = saved_tensors(module)
    for tensor in {id(t): t for name, t in tensors.items() if not (from_hub and name in frozen)}.values():
        group.broadcast_tensor(tensor)
    if extra := [name for name in tensors if name.endswith("_extra_state")]:
        module.load_state_dict({name: tensors[name] for name in extra}, strict=False)
    return checksum


def unsaved_state(model: nn.Module) -> list[Note]:
    names = [name for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]
    message = (
        f"The model's state {', '.join(names[:3])} is not a tensor, so checkpoints and model.safetensors "
        "leave it out. Keep it in a buffer, or have get_extra_state return a tensor."
    )
    return [Note(severity="warning", code="unsaved-state", message=message)] if names else []

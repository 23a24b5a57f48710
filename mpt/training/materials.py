"""What a worker builds before anything is measured: its data, and the model that all start from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mpt.checkpoint.manifest import file_checksum
from mpt.checkpoint.store import read_state
from mpt.checkpoint.tensors import read_tensors, write_tensors
from mpt.checkpoint.weights import read_frozen
from mpt.config import Config
from mpt.data.build import Data, build_data
from mpt.data.order import SampleOrder
from mpt.devices.local import DeviceInfo, activate, describe
from mpt.distributed.group import Group
from mpt.errors import InputError
from mpt.models.build import BuiltModel, build_model
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.tasks.objective import Objective, build_objective
from mpt.training.identity import check_hosts, check_resume, identify
from mpt.training.mail import Mail
from mpt.training.passes import seed_generators
from mpt.training.replica import frozen_weights, saved_tensors
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, WorkerSpec


@dataclass(frozen=True)
class Materials:
    seat: WorkerSpec
    precision_key: str  # the override that sets this worker's precision
    device: torch.device
    hardware: DeviceInfo
    data: Data
    built: BuiltModel
    objective: Objective
    order: SampleOrder
    total_steps: int
    min_batch_size: int
    identity: dict[str, Any]
    saved: dict[str, Any] | None  # the state of the checkpoint to resume
    frozen_sha256: str | None

    @property
    def origin(self) -> dict[str, Any]:
        return {**self.built.origin, "adapter_only": self.built.adapter_only}


def gather_materials(job: Job, group: Group, life: WorkerContext, mail: Mail) -> Materials:
    seat = job.workers[life.local_rank]
    device = torch.device(seat.device)
    torch.set_num_threads(seat.threads)
    activate(device, job.config.precision.tf32)
    saved = group.broadcast(read_state(job.checkpoint) if job.checkpoint and group.rank == 0 else None)
    config = _pin_revision(job.config, saved)
    with life.build_turn():
        seed_generators(device, config.seed)
        data = build_data(config)
        built = build_model(config, data)
        objective = build_objective(config, built, data)
    mail.announce(*data.notes, *built.notes)
    least = _min_batch_size(config, built.module)
    order = _sample_order(config, data, least)
    built.module.train()
    mail.announce(*_widen(built.module), *_unsaved_state(built.module))
    identity = identify(job.config, data, built.module, order.steps_per_epoch)
    check_hosts(group.gather(identity))
    total_steps = config.train.steps or (config.train.epochs or 1) * (order.steps_per_epoch or 0)
    if saved:
        mail.announce(*check_resume(saved, identity, total_steps))
    return Materials(
        seat=seat,
        precision_key=_precision_key(config, life.local_rank),
        device=device,
        hardware=describe(device),
        data=data,
        built=built,
        objective=objective,
        order=order,
        total_steps=total_steps,
        min_batch_size=least,
        identity=identity,
        saved=saved,
        frozen_sha256=_align_weights(job, group, built, saved),
    )


def _precision_key(config: Config, local_rank: int) -> str:
    workers = config.distributed.workers
    own = isinstance(workers, list) and workers[local_rank].precision is not None
    return f"distributed.workers.{local_rank}.precision" if own else "precision.mode"


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def _pin_revision(config: Config, saved: dict[str, Any] | None) -> Config:
    revision = saved and config.model.hf and saved["model_origin"].get("revision")
    if not revision:
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"revision": revision})})


def _min_batch_size(config: Config, model: nn.Module) -> int:
    given = config.train.min_micro_batch_size
    return (2 if has_batch_norm(model) else 1) if given == "auto" else given


def _sample_order(config: Config, data: Data, least: int) -> SampleOrder:
    size, batch_size = data.train.size, config.train.batch_size
    if min(batch_size, size or batch_size) < least:
        raise InputError(
            f"train.batch_size: a batch would hold {min(batch_size, size or batch_size)} samples, and a "
            f"pass needs {least} (train.min_micro_batch_size, which is 2 with BatchNorm). Use larger "
            "batches, or set it to 1"
        )
    order = SampleOrder(
        size,
        batch_size,
        seed=config.seed,
        shuffle=config.data.shuffle,
        drop_last=config.data.drop_last,
        minimum=least,
    )
    if order.steps_per_epoch == 0:
        raise InputError(
            f"data.drop_last leaves nothing: there are {size} samples, and train.batch_size is {batch_size}"
        )
    return order


def _widen(model: nn.Module) -> list[Note]:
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


def _align_weights(job: Job, group: Group, built: BuiltModel, saved: dict[str, Any] | None) -> str | None:
    """Give every worker rank 0's weights: its fresh ones, or those of the checkpoint.

    Returns the checksum of the file of frozen weights, on rank 0 and where there is one.
    """
    module, folder = built.module, RunFolder(job.run_dir)
    frozen = frozen_weights(module)
    from_hub = built.pinned and built.adapter_only  # fetched by revision, so neither saved nor sent
    checksum = None
    if group.rank == 0 and job.checkpoint and saved:
        checksum = saved["frozen_sha256"]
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
        group.overwrite(tensor)
    if extra := [name for name in tensors if name.endswith("_extra_state")]:
        module.load_state_dict({name: tensors[name] for name in extra}, strict=False)
    return checksum


def _unsaved_state(model: nn.Module) -> list[Note]:
    names = [name for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]
    message = (
        f"The model's state {', '.join(names[:3])} is not a tensor, so checkpoints and model.safetensors "
        "leave it out. Keep it in a buffer, or have get_extra_state return a tensor."
    )
    return [Note(severity="warning", code="unsaved-state", message=message)] if names else []

"""What a worker builds before anything is measured: its data, its model and the order of the samples."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from mpt.config import Config
from mpt.data.loading.order import SampleOrder
from mpt.data.source import Source
from mpt.devices.local import DTYPES, DeviceInfo, activate, describe
from mpt.distributed.backend import Backend, start_backend
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.micro_batch import ForwardContext, seed_generators
from mpt.errors import InputError
from mpt.memory.caps import resident_limit
from mpt.memory.samples import smallest_pass
from mpt.memory.startup import as_planned, plan_memory, releasing_files_if_capped, replan_on_out_of_memory
from mpt.models.quantize import quantize_layers
from mpt.precision.placement import place_trainable, widen_buffers
from mpt.tasks.build import build_data, build_model, build_objective
from mpt.tasks.objective import Objective
from mpt.tasks.sample_view import view_samples
from mpt.training.setup.identity import check_hosts, check_resume, identify
from mpt.training.setup.users_code import model_notes, start_training_mode
from mpt.training.setup.weights import check_dtypes, load_initial_weights, loads_as_stored, unsaved_state
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, WorkerSpec
from mpt.worker.memory_plan import MemoryPlan


@dataclass(frozen=True)
class Setup:
    config: Config
    rank: int
    spec: WorkerSpec
    precision_key: str  # the override that sets this worker's precision
    device: torch.device
    hardware: DeviceInfo
    backend: Backend
    plan: MemoryPlan  # of memory, for all ranks. `config` and `spec` hold this worker's part of it
    train_data: Source
    val_data: Source | None
    model: nn.Module
    model_origin: dict[str, Any]
    objective: Objective
    order: SampleOrder
    total_steps: int
    min_batch_size: int
    identity: dict[str, Any]
    saved: dict[str, Any] | None  # the state of the checkpoint to resume
    frozen_sha256: str | None

    @property
    def forward(self) -> ForwardContext:
        return ForwardContext(
            self.model, self.objective, self.train_data, self.device, self.config.seed, self.rank
        )

    @property
    def fitting_precisions(self) -> list[str]:
        return [name for name in DTYPES if name != "fp32" or not self.plan.workers[self.rank].needs_half]

    def memory_limit(self) -> AbstractContextManager[None]:
        """Hold a CPU worker to its cap, around its passes. A GPU's allocator is capped once and for all."""
        return resident_limit(self.spec.memory_bytes if self.device.type == "cpu" else None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "identity": self.identity,
            "model_origin": self.model_origin,
            "frozen_sha256": self.frozen_sha256,
        }


def build_setup(
    job: Job, group: Group, context: WorkerContext, checkpoint: CheckpointReader | None, events: EventQueue
) -> Setup:
    spec = job.workers[context.local_rank]
    device = torch.device(spec.device)
    torch.set_num_threads(spec.threads)
    activate(device, job.config.precision.tf32)
    saved = checkpoint.state if checkpoint else None
    backend = start_backend(job, group, device, context)
    config = _pin_revision(job.config, saved)
    as_stored = loads_as_stored(config, spec, group)
    with context.build_turn():
        seed_generators(device, config.seed)
        data = build_data(config)
        built = build_model(config, data, as_stored)
        objective = build_objective(config, built, data)
    # On a resume, no weight starts from random values: the checkpoint replaces them all.
    built_notes = [note for note in built.notes if not (job.checkpoint and note.code == "fresh-weights")]
    events.announce(*backend.notes, *data.readings, *data.notes, *built_notes)
    if group.rank == 0 and job.samples:
        with data.train.preserved():
            events.send(*view_samples(data.train, data.task, job.samples))
    model = built.module
    events.announce(*start_training_mode(config, model), *model_notes(config, model, objective.functions))
    least = smallest_pass(config, model)
    order = _sample_order(config, data.train.size, least, data.sample_weights)
    events.announce(*check_dtypes(model), *unsaved_state(model))
    identity = identify(job.config, data, model, order.steps_per_epoch)
    check_hosts(group.gather(identity))
    total_steps = config.train.steps or (config.train.epochs or 1) * (order.steps_per_epoch or 0)
    if saved:
        events.announce(*check_resume(saved, identity, total_steps))
    plan = job.plan or plan_memory(
        job.config, spec, model, data, group, events, local_workers=job.workers, retries=job.retries
    )
    config, spec = as_planned(job.config, spec, plan.workers[group.rank])
    with replan_on_out_of_memory(plan, spec, group.rank), releasing_files_if_capped(spec, model):
        if not job.check:  # before a checkpoint's weights replace those that the run started from
            data.task.precompute(lambda: model, device)
        # The dry run places the other frozen weights, in the precision that it picks.
        if plan.sharding == "none":
            place_trainable(model, device)
        else:
            widen_buffers(model)
        frozen_sha256 = load_initial_weights(job, group, built, checkpoint, plan.sharding != "none")
        if config.model.quantize:
            quantize_layers(model, config.model.quantize, device, config.precision.fp32_modules)
    return Setup(
        config=config,
        rank=group.rank,
        spec=spec,
        precision_key=_precision_key(config, context.local_rank),
        device=device,
        hardware=describe(device),
        backend=backend,
        plan=plan,
        train_data=data.train,
        val_data=data.val,
        model=model,
        model_origin={**built.origin, "adapter_only": built.adapter_only},
        objective=objective,
        order=order,
        total_steps=total_steps,
        min_batch_size=least,
        identity=identity,
        saved=saved,
        frozen_sha256=frozen_sha256,
    )


def _precision_key(config: Config, local_rank: int) -> str:
    workers = config.distributed.workers
    own = isinstance(workers, list) and workers[local_rank].precision is not None
    return f"distributed.workers.{local_rank}.precision" if own else "precision.mode"


def _pin_revision(config: Config, saved: dict[str, Any] | None) -> Config:
    revision = saved and config.model.hf and saved["model_origin"].get("revision")
    if not revision:
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"revision": revision})})


def _sample_order(config: Config, size: int | None, least: int, weights: np.ndarray | None) -> SampleOrder:
    batch_size = config.train.batch_size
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
        weights=weights,
    )
    if order.steps_per_epoch == 0:
        raise InputError(
            f"data.drop_last leaves nothing: there are {size} samples, and train.batch_size is {batch_size}"
        )
    return order

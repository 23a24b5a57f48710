"""Loading what a run trains: its data, its model on the host, and the order of its samples."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mpt.config import Config
from mpt.data.loading.order import Draws, SampleOrder
from mpt.devices.kinds import is_host
from mpt.devices.local import device_for
from mpt.distributed.backend import Backend, start_backend
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.micro_batch import ForwardContext, seed_generators
from mpt.errors import InputError
from mpt.launch.run_folder.source_files import changed_listed_files
from mpt.memory.caps import resident_limit
from mpt.memory.samples import smallest_pass
from mpt.models.spec import BuiltModel
from mpt.runs.events import Starting, StartupPhase
from mpt.runs.folder import RunFolder
from mpt.tasks.build import Data, build_data, build_model, build_objective
from mpt.tasks.objective import Objective
from mpt.tasks.sample_view import view_samples
from mpt.training.setup.identity import check_hosts, check_resume, identify
from mpt.training.setup.users_code import model_notes, start_training_mode
from mpt.training.setup.weights import check_dtypes, loads_as_stored, saved_model, unsaved_state
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job, WorkerSpec


@dataclass(frozen=True)
class Worker:
    """This process's place in the run, and its links to the launcher and the other workers."""

    job: Job
    spec: WorkerSpec
    device: torch.device
    group: Group
    backend: Backend
    context: WorkerContext
    events: EventQueue
    _phases: dict[StartupPhase, float] = field(default_factory=dict)  # when each began

    @classmethod
    def start(cls, job: Job, group: Group, context: WorkerContext, events: EventQueue) -> "Worker":
        """Take the worker's device, and connect to the others."""
        spec = job.workers[context.local_rank]
        device = torch.device(spec.device)
        torch.set_num_threads(spec.threads)
        device_for(device).activate(job.config.precision.tf32)
        backend = start_backend(job, group, device, context)
        events.announce(*backend.notes)
        return cls(job, spec, device, group, backend, context, events, {"imports": job.launched_at})

    @property
    def precision_key(self) -> str:
        """The override that sets this worker's precision."""
        workers, rank = self.job.config.distributed.workers, self.context.local_rank
        own = isinstance(workers, list) and workers[rank].precision is not None
        return f"distributed.workers.{rank}.precision" if own else "precision.mode"

    @property
    def is_capped_cpu(self) -> bool:
        return is_host(self.device) and self.spec.memory_bytes is not None

    def memory_limit(self) -> AbstractContextManager[None]:
        """Hold a CPU worker to its cap, around its passes. A GPU's allocator is capped once and for all."""
        return resident_limit(self.spec.memory_bytes if self.is_capped_cpu else None)

    def release_memory(self) -> None:
        """Give back what set-up has freed, on the host and on the device."""
        for device in {torch.device("cpu"), self.device}:
            device_for(device).release_memory()

    def begin(self, phase: StartupPhase) -> None:
        """Say that start-up has reached this phase."""
        self._phases[phase] = time.time()
        self.events.write_now(Starting(phase=phase), RunFolder(self.job.run_dir).worker_events)

    def phase_seconds(self) -> dict[str, float]:
        ends = [*list(self._phases.values())[1:], time.time()]
        return {
            name: round(end - start, 3) for (name, start), end in zip(self._phases.items(), ends, strict=True)
        }


@dataclass(frozen=True)
class Loaded:
    """What is to be trained. It is the same on every worker, whatever the plan."""

    data: Data
    built: BuiltModel
    objective: Objective
    forward: ForwardContext
    order: SampleOrder
    total_steps: int
    least_samples: int  # in a pass
    identity: dict[str, Any]
    checkpoint: CheckpointReader | None  # to resume

    @property
    def model(self) -> nn.Module:
        return self.built.module

    @property
    def first_step(self) -> int:
        return self.checkpoint.state["step"] if self.checkpoint else 0

    @property
    def saved_layout(self) -> bool | None:
        """Whether the run to resume had chosen channels_last."""
        return self.checkpoint.state["channels_last"] if self.checkpoint else None

    @property
    def trial_step(self) -> int:
        """The step whose batch trial passes use. A stream cannot go back, so it is read where it resumes."""
        return self.first_step if self.data.train.size is None else 0


def load(worker: Worker) -> Loaded:
    """Read the data, build the model on the host, and check both against other hosts and any checkpoint."""
    job, group, events, config = worker.job, worker.group, worker.events, worker.job.config
    worker.begin("data")
    checkpoint = CheckpointReader.open(group, job.checkpoint)
    saved = checkpoint.state if checkpoint else None
    as_stored, resumed = loads_as_stored(config, worker.spec, group), saved_model(job, saved)
    with worker.context.build_turn():
        seed_generators(worker.device, config.seed)
        data = build_data(config, resumed)
        worker.begin("model")
        built = build_model(config, data, as_stored, resumed)
        objective = build_objective(config, built, data)
    # On a resume, no weight starts from random values: the checkpoint replaces them all.
    built_notes = [note for note in built.notes if not (job.checkpoint and note.code == "fresh-weights")]
    events.announce(*data.readings, *data.notes, *built_notes)
    if group.rank == 0 and job.samples:
        with data.train.preserved():
            events.send(*view_samples(data.train, data.task, job.samples))
    model = built.module
    events.announce(*start_training_mode(config, model), *model_notes(config, model, objective.functions))
    least = smallest_pass(config, model)
    order = _sample_order(config, data.task.batch_size, data.train.size, least, data.sample_weights)
    events.announce(*check_dtypes(model), *unsaved_state(model))
    identity = identify(config, data, model, order.steps_per_epoch)
    check_hosts(group.gather(identity))
    total_steps = config.train.steps or (config.train.epochs or 1) * (order.steps_per_epoch or 0)
    if saved:
        other_images = group.rank == 0 and bool(changed_listed_files(RunFolder(job.run_dir), config))
        events.announce(*check_resume(saved, identity, total_steps, other_images))
    forward = ForwardContext(model, objective, data.train, worker.device, config.seed, group.rank)
    return Loaded(data, built, objective, forward, order, total_steps, least, identity, checkpoint)


def _sample_order(
    config: Config, batch_size: int, size: int | None, least: int, weights: Draws | None
) -> SampleOrder:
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

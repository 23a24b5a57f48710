"""Planning a run's memory before the model is placed, and asking for a step down if the plan was wrong."""

import contextlib
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil
import torch
from torch import nn

from mpt.config import Config
from mpt.devices.errors import OutOfMemory
from mpt.devices.heap import release_free_memory
from mpt.devices.local import describe, is_out_of_memory, peak_resident_bytes
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.errors import InputError
from mpt.memory import devices as sizes
from mpt.memory.caps import cap_allocator
from mpt.memory.isolated import in_child
from mpt.memory.job import plan_job, plan_without_tracing, roomy_job
from mpt.memory.model_size import held_bytes
from mpt.memory.planner.decision import Decision
from mpt.memory.planner.inputs import Device, requiring_first_host
from mpt.memory.samples import longest_batches, smallest_pass, token_lengths
from mpt.models.mapped import releasing_files, unmap_read_pages
from mpt.runs.events import Note
from mpt.tasks.build import Data
from mpt.worker.job import WorkerSpec
from mpt.worker.memory_plan import MemoryPlan, WorkerMemory
from mpt.worker.retry import MemoryRetry, RetryNeeded


def plan_memory(
    config: Config,
    spec: WorkerSpec,
    model: nn.Module,
    data: Data,
    group: Group,
    events: EventQueue,
    *,
    local_workers: Sequence[WorkerSpec],
    retries: Sequence[MemoryRetry],
) -> MemoryPlan:
    """Agree on a plan that uses every worker. One that leaves a worker out raises `RetryNeeded`."""
    if spec.memory_bytes and spec.device != "cpu":
        cap_allocator(torch.device(spec.device), spec.memory_bytes)
    specs, found = zip(*group.gather((spec, _own_device(config, spec, model, local_workers))), strict=True)
    devices, capped = requiring_first_host(_named(found)), any(each.memory_bytes for each in specs)
    decision = group.broadcast(_decide(config, model, data, devices, capped) if group.rank == 0 else None)
    assert decision is not None
    if not decision.fits:
        if failures := [retry.message for retry in retries if retry.failed]:
            raise OutOfMemory(f"{failures[-1]}\nNo arrangement asks less of it. {decision.offers}".strip())
        raise InputError(decision.message)
    if left_out := {rank: each.reason for rank, each in enumerate(decision.plan.workers) if not each.used}:
        message = " ".join(f"{devices[rank].name} is left out: {why}." for rank, why in left_out.items())
        raise RetryNeeded(MemoryRetry(message=message, left_out=[specs[rank].id for rank in left_out]))
    events.announce(*_notes(decision))
    return decision.plan


def as_planned(config: Config, spec: WorkerSpec, own: WorkerMemory) -> tuple[Config, WorkerSpec]:
    """This worker's config and spec, with what the plan has chosen where the user had not."""
    section = config.precision
    switches = {
        "cast_model": own.cast_model,
        "gradient_checkpointing": section.gradient_checkpointing or own.gradient_checkpointing,
    }
    size = spec.micro_batch_size or (None if own.micro_batch_tokens else own.micro_batch_size)
    return (
        config.model_copy(update={"precision": section.model_copy(update=switches)}),
        spec.model_copy(update={"micro_batch_size": size}),
    )


@contextlib.contextmanager
def replan_on_out_of_memory(plan: MemoryPlan, spec: WorkerSpec, rank: int) -> Iterator[None]:
    """Turn running out of memory, where smaller passes were no cure, into a request for a leaner plan."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0].removeprefix("out of memory: ").rstrip(".")
        message = f"Rank {rank} ran out of memory: {reason or type(error).__name__}."
        raise RetryNeeded(MemoryRetry(message=message, failed={spec.id: plan.role(rank)})) from error


def releasing_files_if_capped(spec: WorkerSpec, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For the code that reads and places the weights. A CPU worker's cap counts the pages of their files."""
    capped = spec.device == "cpu" and spec.memory_bytes is not None
    return releasing_files(model.parameters()) if capped else contextlib.nullcontext()


def _decide(
    config: Config, model: nn.Module, data: Data, devices: Sequence[Device], capped: bool
) -> Decision:
    if not capped and (plan := roomy_job(config, model, devices)):
        return Decision(True, plan)
    least, lengths = smallest_pass(config, model), token_lengths(config, data.train)
    batches = longest_batches(data.train, least, config.train.batch_size)
    try:
        # A traced pass runs the user's code, on tensors that must not end up in any cache of theirs.
        return in_child(lambda: plan_job(config, model, data.task, batches, lengths, devices))
    except ChildProcessError as error:
        return plan_without_tracing(config, model, least, devices, str(error))


def _own_device(
    config: Config, spec: WorkerSpec, model: nn.Module, local_workers: Sequence[WorkerSpec]
) -> Device:
    device = torch.device(spec.device)
    hardware, sharers = describe(device), sum(other.device == spec.device for other in local_workers)
    host_bytes, speed, built = sizes.free_host_memory(), spec.threads, held_bytes(model)
    if device.type == "cpu":
        release_free_memory()
        unmap_read_pages(model.parameters())
        resident = psutil.Process().memory_info().rss
        free, overhead = host_bytes // sharers + resident, sizes.cpu_overhead(resident - built)
        if spec.memory_bytes:  # the peak includes the files that were read into the model
            built = max(built, peak_resident_bytes() - overhead)
    else:
        free = torch.cuda.mem_get_info(device)[0] // sharers + torch.cuda.memory_reserved(device)
        overhead = sizes.CUDA_WORKSPACE_BYTES
        speed = torch.cuda.get_device_properties(device).multi_processor_count
        spec = spec.model_copy(update={"memory_bytes": min(spec.memory_bytes or free, free)})
    return sizes.planned_device(
        config,
        spec,
        name=spec.device,
        free_bytes=free,
        overhead_bytes=overhead,
        built_bytes=built,
        native_half=hardware.native_bf16 or hardware.native_fp16,
        host_bytes=host_bytes,
        cpu_neighbours=sharers,
        speed=speed,
        host=f"{socket.gethostname()}/{spec.id.partition('.')[0]}",
    )


def _named(devices: Sequence[Device]) -> list[Device]:
    """Name each worker so that it can be told from the others."""
    names = Counter(device.name for device in devices)
    return [
        replace(device, name=device.name if names[device.name] == 1 else f"rank {rank}")
        for rank, device in enumerate(devices)
    ]


def _notes(decision: Decision) -> Iterator[Note]:
    if decision.summary:
        yield Note(severity="info", code="memory-plan", message=decision.message)
    for caveat in decision.caveats:
        yield Note(severity="info", code="memory-estimate", message=caveat)

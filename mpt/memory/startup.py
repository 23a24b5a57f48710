"""Planning a run's memory before the model is placed, and asking for a step down if the plan was wrong.

With no `memory` key and a state under half of every device, a run skips the trace and trains unsharded,
unless the config asks for sharding or offload, or summing the gradients would be slow. The devices and the
link are timed only if the choice depends on them.
"""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from mpt.config import Config
from mpt.devices.errors import OutOfMemory
from mpt.devices.kinds import is_host
from mpt.devices.local import device_for, is_out_of_memory
from mpt.distributed.backend import Backend
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.errors import InputError
from mpt.memory import devices as sizes
from mpt.memory.isolated import in_child
from mpt.memory.job import PlanningJob
from mpt.memory.model_size import held_bytes
from mpt.memory.obstacles import STAGES
from mpt.memory.planner.choice import needs_timing, untraced_plan
from mpt.memory.planner.decision import Decision
from mpt.memory.planner.inputs import Obstacle, PlannedDevice, Workload, requiring_first_host
from mpt.memory.samples import longest_batches, token_lengths
from mpt.memory.speeds import measure_link, measure_speeds, without_noise
from mpt.models.mapped import is_mapped, releasing_files, unmap_read_pages
from mpt.models.quantize import with_quantization
from mpt.runs.events import Note
from mpt.tasks.build import Data
from mpt.worker.job import WorkerSpec
from mpt.worker.memory_plan import MemoryPlan
from mpt.worker.retry import MemoryRetry, RetryNeeded

_TIMING_SHARE = 1 / 32  # of a worker's memory beyond its overhead, which the tensors of a timing may take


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
    backend: Backend,
) -> MemoryPlan:
    """Agree on a plan that uses every worker. One that leaves a worker out raises `RetryNeeded`."""
    config = with_quantization(config, model)
    if spec.memory_bytes:
        device_for(spec.device).limit_memory(spec.memory_bytes)
    specs, found = zip(*group.gather((spec, _own_device(config, spec, model, local_workers))), strict=True)
    devices, capped = requiring_first_host(_named(found)), any(each.memory_bytes for each in specs)
    known = tuple(Obstacle(retry.no_stages, STAGES) for retry in retries if retry.no_stages)
    job = PlanningJob(config, model, data.task, token_lengths(config, data.train), known, data.train)
    workload = job.without_activations(devices)
    if group.broadcast(needs_timing(workload, devices)):
        devices, link_speed = _timed(devices, spec, group, backend.handle)
        workload = replace(workload, link_speed=link_speed)
    decision = group.broadcast(_decide(job, data, workload, devices, capped) if group.rank == 0 else None)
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
    """Return a context for reading the weights, since a CPU worker's cap counts the pages of their files."""
    capped = is_host(spec.device) and spec.memory_bytes is not None
    return releasing_files(model.parameters()) if capped else contextlib.nullcontext()


def _decide(
    job: PlanningJob, data: Data, untraced: Workload, devices: Sequence[PlannedDevice], capped: bool
) -> Decision:
    if not capped and (plan := untraced_plan(untraced, devices)):
        return Decision(True, plan)
    batches = longest_batches(data.train, untraced.min_micro_batch_size, untraced.batch_size)
    try:
        # A traced pass runs the user's code, on tensors that must not end up in any cache of theirs.
        return in_child(lambda: job.plan(devices, untraced.link_speed, batches))
    except ChildProcessError as error:
        return job.plan_untraced(devices, untraced.link_speed, str(error))


def _timed(
    devices: Sequence[PlannedDevice], spec: WorkerSpec, group: Group, handle: object
) -> tuple[list[PlannedDevice], float]:
    """Return the devices with their measured speeds, and the link's. All workers call it alike."""
    own, device = devices[group.rank], device_for(spec.device)
    room = max(2**20, int(_TIMING_SHARE * (own.memory_bytes - own.overhead_bytes)))
    speeds = without_noise(group.gather(measure_speeds(device, own.half, spec.slowdown, room)))
    link_speed = measure_link(device, group, handle, room) if group.size > 1 else Workload.link_speed
    device.release_memory()
    return [replace(each, speeds=timed) for each, timed in zip(devices, speeds, strict=True)], link_speed


def _own_device(
    config: Config, spec: WorkerSpec, model: nn.Module, local_workers: Sequence[WorkerSpec]
) -> PlannedDevice:
    device, sharers = device_for(spec.device), sum(other.device == spec.device for other in local_workers)
    host_bytes, built = sizes.free_host_memory(), held_bytes(model)
    if device.is_host:
        device.release_memory()
        unmap_read_pages(model.parameters())
        free, (resident, peak) = device.free_memory(sharers), device.used_memory()
        overhead = sizes.cpu_overhead(resident - built)
        if spec.memory_bytes:  # the peak includes the files that were read into the model
            built = max(built, peak - overhead)
    else:
        free, overhead = device.free_memory(sharers), sizes.CUDA_WORKSPACE_BYTES
        spec = spec.model_copy(update={"memory_bytes": min(spec.memory_bytes or free, free)})
    settings = " ".join(value for name, value in os.environ.items() if name.endswith("_ALLOC_CONF"))
    return sizes.planned_device(
        config,
        spec,
        name=spec.device,
        free_bytes=free,
        overhead_bytes=overhead,
        built_bytes=built,
        native_half=bool(device.native_halves()),
        host_bytes=host_bytes,
        cpu_neighbours=sharers,
        speeds=sizes.assumed_speeds(device.is_host, device.compute_units()),
        fragments=not device.is_host and "expandable_segments:True" not in settings,
        maps_files=all(is_mapped(p) for p in model.parameters() if p.ndim > 1 and not p.requires_grad),
        host=f"{socket.gethostname()}/{spec.id.partition('.')[0]}",
    )


def _named(devices: Sequence[PlannedDevice]) -> list[PlannedDevice]:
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

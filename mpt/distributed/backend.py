"""Starting the backend that carries tensors between workers: NCCL where it works, otherwise gloo."""

import os
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from mpt import cache
from mpt.devices.backend import (
    ENOUGH_SHARED_MEMORY,
    NO_PEER_TO_PEER,
    NO_SHARED_MEMORY,
    nccl_attempts,
    why_not_nccl,
)
from mpt.devices.local import device_for
from mpt.devices.system import read_text
from mpt.distributed.group import Group
from mpt.distributed.probe import Failure, Probe, check_collectives, run_probe
from mpt.distributed.rendezvous import COLLECTIVE_TIMEOUT
from mpt.errors import InputError, MptError
from mpt.runs.events import Note
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Job

_SHARED_MEMORY = Path("/dev/shm")
_TRANSPORTS = {NO_PEER_TO_PEER: "peer-to-peer copies", NO_SHARED_MEMORY: "shared memory"}


@dataclass(frozen=True)
class Backend:
    name: Literal["nccl", "gloo"]
    handle: Any  # the process group, for torch.distributed's `group` argument
    notes: list[Note] = field(default_factory=list)

    def close(self) -> None:
        if self.name == "nccl":
            dist.destroy_process_group(self.handle)


@dataclass(frozen=True)
class _Worker:
    """What decides whether NCCL works for one worker. A reboot may change the driver or the BIOS."""

    gpu: str | None
    build: str
    boot: str
    variables: dict[str, str]
    shared_memory_bytes: int


def start_backend(job: Job, group: Group, device: torch.device, context: WorkerContext) -> Backend:
    """Obey `distributed.backend`, or under `auto` take the first way of running NCCL that works.

    Call it before anything fills the GPU: NCCL allocates outside torch, and cannot reclaim torch's cache.
    """
    requested = job.config.distributed.backend
    if group.size == 1 or requested == "gloo":
        return Backend("gloo", group.handle)
    workers = group.gather(_describe_worker(device))
    obstacle = why_not_nccl([worker.gpu for worker in workers], [worker.build for worker in workers])
    if obstacle and requested == "nccl":
        raise InputError(f"distributed.backend: {obstacle}. Set it to auto or gloo.")
    if obstacle:
        note = Note(severity="info", code="backend", message=f"The workers sync through gloo: {obstacle}.")
        return Backend("gloo", group.handle, [note] if any(worker.gpu for worker in workers) else [])
    if requested == "nccl":
        return Backend("nccl", start_nccl(group, device, context))
    folder = job.scratch if group.size == len(job.workers) else None
    variables, failure = _working_attempt(group, device, workers, folder)
    notes = [_detour_note(variables, failure, workers)] if failure else []
    if variables is None:
        return Backend("gloo", group.handle, notes)
    os.environ.update(dict.fromkeys(variables, "1"))
    return Backend("nccl", start_nccl(group, device, context), notes)


def start_nccl(group: Group, device: torch.device, context: WorkerContext) -> Any:
    """Make an NCCL group and use it once, which is when it connects and takes its memory."""
    group.barrier()
    context.beat(Phase.CONNECTING)
    # A locally made group can get the name of a destroyed one, and then reads its addresses from the store.
    subset = group.size < dist.get_world_size()
    handle = dist.new_group(
        group.ranks, backend="nccl", timeout=COLLECTIVE_TIMEOUT, use_local_synchronization=subset
    )
    try:
        check_collectives(device, handle)
    except (RuntimeError, ArithmeticError) as error:
        raise MptError(
            f"NCCL does not work between these GPUs: {error}\nSet distributed.backend=gloo, or leave it at "
            "auto, which also tries NCCL without peer-to-peer copies."
        ) from error
    group.barrier()  # or a worker that went on would excuse one that hangs
    context.beat(Phase.LOADING)
    return handle


def _describe_worker(device: torch.device) -> _Worker:
    own = device_for(device)
    return _Worker(
        gpu=own.describe().uuid if own.collectives == "nccl" else None,
        build=str(torch.__version__),
        boot=read_text(Path("/proc/sys/kernel/random/boot_id")),
        variables={name: value for name, value in os.environ.items() if name.startswith("NCCL_")},
        shared_memory_bytes=shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else 0,
    )


def _working_attempt(
    group: Group, device: torch.device, workers: list[_Worker], folder: Path | None
) -> tuple[list[str] | None, str | None]:
    """The variables with which NCCL works, None if there are none; and why it fails without any."""
    key = [vars(worker) for worker in workers]
    if known := group.broadcast(cache.recall("nccl", key)):
        return known["variables"], known["failure"]
    set_by_user = {name for worker in workers for name in worker.variables}
    first_failure = None
    for variables in nccl_attempts(min(worker.shared_memory_bytes for worker in workers), set_by_user):
        name = group.broadcast(f"probe-{uuid.uuid4().hex}")
        store = str(folder / name) if folder else None
        probe = Probe("nccl", str(device), group.rank, group.size, name, store)
        failure = _root_cause(group.gather(run_probe(probe, dict.fromkeys(variables, "1"))))
        if failure is None:
            cache.remember("nccl", key, {"variables": variables, "failure": first_failure})
            return list(variables), first_failure
        first_failure = first_failure or failure
    return None, first_failure


def _root_cause(failures: list[Failure | None]) -> str | None:
    """One rank's error leaves the others waiting, so an error says more than a hang."""
    found = sorted((failure for failure in failures if failure), key=lambda failure: failure.hung)
    return found[0].message if found else None


def _detour_note(variables: list[str] | None, failure: str, workers: list[_Worker]) -> Note:
    if variables is None:
        taken = "so the workers sync through gloo, which is slower"
    else:
        transports = " or ".join(_TRANSPORTS[name] for name in variables)
        taken = f"so it runs without {transports} ({' '.join(f'{name}=1' for name in variables)})"
    message = f"NCCL failed a trial sum ({failure.rstrip('.')}), {taken}."
    if (size := min(worker.shared_memory_bytes for worker in workers)) < ENOUGH_SHARED_MEMORY:
        message += f" /dev/shm holds only {size // 2**20} MB; start a Docker container with --shm-size=1g."
    if variables is None:
        message += " Naming gloo skips the trials."
        return Note(severity="warning", code="backend", message=message, fix="distributed.backend=gloo")
    return Note(severity="info", code="backend", message=message)

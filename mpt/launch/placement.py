"""Which device, how many threads and which cores each worker of this host gets."""

import os
from collections.abc import Sequence

from mpt.config import Config
from mpt.devices.cores import core_budget, usable_cores
from mpt.devices.discovery import discover
from mpt.devices.kinds import is_host
from mpt.devices.selection import select_devices
from mpt.worker.job import WorkerSpec

# A GPU worker's threads only prepare batches, and more of them would take cores from CPU workers and loaders.
_GPU_THREADS = 4


def choose_devices(config: Config) -> tuple[list[str], list[str]]:
    """The device of each worker, and warnings."""
    workers = config.distributed.workers
    requested = workers if isinstance(workers, str | int) else [worker.device for worker in workers]
    if not isinstance(requested, str | int) and requested and all(map(is_host, requested)):
        return list(requested), []  # looking for GPUs can take seconds
    return select_devices(requested, discover())


def place_workers(config: Config, neighbours: int = 0, devices: Sequence[str] = ()) -> list[WorkerSpec]:
    """Describe each local worker. `neighbours` counts other launchers' workers on the same cores.

    `devices` are taken in place of those that this host has.
    """
    devices = devices or choose_devices(config)[0]
    workers = config.distributed.workers
    asked = [{}] * len(devices) if isinstance(workers, str | int) else [dict(w) for w in workers]
    budget = core_budget() * len(devices) // (len(devices) + neighbours)
    threads = divide_threads(devices, [_chosen(entry, "threads") for entry in asked], budget, _thread_limit())
    pins = None
    if all(map(is_host, devices)) and not neighbours and config.data.loader_workers in ("auto", 0):
        pins = pin_cores(threads, usable_cores()) if hasattr(os, "sched_setaffinity") else None
    return [
        WorkerSpec(
            device=device,
            threads=threads[index],
            cores=pins[index] if pins else None,
            precision=entry.get("precision") or config.precision.mode,
            micro_batch_size=_chosen(entry, "micro_batch_size")
            or _chosen(dict(config.train), "micro_batch_size"),
            slowdown=entry.get("slowdown") or 1.0,
            memory_bytes=entry.get("memory"),
            blocks=entry.get("blocks"),
            streamed_blocks=entry.get("streamed_blocks"),
        )
        for index, (device, entry) in enumerate(zip(devices, asked, strict=True))
    ]


def divide_threads(
    devices: Sequence[str], asked: Sequence[int | None], budget: int, limit: int | None = None
) -> list[int]:
    """Give each worker the threads that it asks for, or an equal share of the rest, up to `limit`."""
    undecided = [device for device, count in zip(devices, asked, strict=True) if count is None]
    on_cpu, spare = sum(map(is_host, undecided)), budget - sum(count or 0 for count in asked)
    on_gpu = len(undecided) - on_cpu
    gpu_threads = 1 if on_cpu else min(_GPU_THREADS, spare // max(on_gpu, 1))
    cpu_threads = (spare - on_gpu) // max(on_cpu, 1)
    return [
        count or max(1, min(cpu_threads if is_host(device) else gpu_threads, limit or budget))
        for device, count in zip(devices, asked, strict=True)
    ]


def pin_cores(threads: Sequence[int], cores: Sequence[int]) -> list[list[int]] | None:
    """Give each worker cores of its own, but only if the workers fill the machine exactly.

    With cores to spare, two runs would pile onto the same ones while others idle; with too few, workers
    that share a core could not move to one that falls free.
    """
    if len(threads) < 2 or sum(threads) != len(cores):
        return None
    free = iter(cores)
    return [[next(free) for _ in range(count)] for count in threads]


def _chosen(settings: dict[str, object], key: str) -> int | None:
    value = settings.get(key)
    return value if isinstance(value, int) else None


def _thread_limit() -> int | None:
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else None

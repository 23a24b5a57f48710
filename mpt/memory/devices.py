"""Describing workers to the memory planner."""

from dataclasses import replace

import psutil

from mpt.config import Config
from mpt.devices.cores import memory_budget
from mpt.devices.kinds import is_host
from mpt.memory.planner.inputs import PlannedDevice, Speeds
from mpt.worker.job import WorkerSpec

MIB = 2**20
CUDA_CONTEXT_BYTES = 600 * MIB  # the driver's, the libraries' and NCCL's, outside torch's allocator
CUDA_WORKSPACE_BYTES = 96 * MIB  # cuBLAS's, inside it
CPU_RUNTIME_BYTES = 64 * MIB  # what a process gains once it trains: kernels' code and buffers, gloo
CPU_THREAD_FLOPS = 50e9
ASSUMED_MULTIPROCESSORS = 46  # of the card that `Speeds` stands for


def free_host_memory() -> int:
    return min(memory_budget(), psutil.virtual_memory().available)


def assumed_speeds(on_host: bool, units: int | None = None) -> Speeds:
    """Return the speeds of a device that was not timed, from its threads or multiprocessors if known."""
    if on_host:
        return Speeds(flops=(units or 1) * CPU_THREAD_FLOPS, memory=Speeds.host, upload=Speeds.host / 2)
    return Speeds(flops=Speeds.flops * (units or ASSUMED_MULTIPROCESSORS) / ASSUMED_MULTIPROCESSORS)


def cpu_overhead(resident_bytes: int) -> int:
    """Return the overhead of a CPU worker that has this much resident, rounded so that plans repeat."""
    return -(-resident_bytes // (16 * MIB)) * 16 * MIB + CPU_RUNTIME_BYTES


def planned_device(
    config: Config,
    spec: WorkerSpec,
    *,
    name: str,
    free_bytes: int,
    overhead_bytes: int,
    native_half: bool,
    host_bytes: int,
    built_bytes: int = 0,
    cpu_neighbours: int = 1,
    speeds: Speeds,
    fragments: bool = False,
    maps_files: bool = False,
    host: str = "",
) -> PlannedDevice:
    """Describe a worker. `free_bytes` is its part of its device's, and `cpu_neighbours` counts itself."""
    is_cpu, section = is_host(spec.device), config.distributed
    # Shared pages count in full towards each process's resident size, and so towards a cap.
    shares = is_cpu and section.shared_memory and spec.memory_bytes is None and section.policy != "el-che"
    return PlannedDevice(
        name=name,
        memory_bytes=spec.memory_bytes or free_bytes,
        overhead_bytes=overhead_bytes,
        built_bytes=built_bytes if is_cpu else 0,
        is_cpu=is_cpu,
        half=native_half if spec.precision == "auto" else spec.precision != "fp32",
        speeds=replace(speeds, flops=speeds.flops / spec.slowdown, memory=speeds.memory / spec.slowdown),
        fragments=fragments,
        can_stream=not is_cpu or maps_files or bool(spec.streamed_blocks),
        least_streamed=spec.streamed_blocks or 0,
        blocks=spec.blocks,
        micro_batch_size=spec.micro_batch_size,
        optional=section.workers == "auto" and not is_cpu,
        host=host,
        host_memory_bytes=host_bytes,
        shared_by=cpu_neighbours if shares else 1,
        failed=spec.failed_role,
    )

"""Describing workers to the memory planner."""

import psutil

from mpt.config import Config
from mpt.devices.cores import memory_budget
from mpt.memory.planner.inputs import Device
from mpt.worker.job import WorkerSpec

MIB = 2**20
CUDA_CONTEXT_BYTES = 600 * MIB  # the driver's, the libraries' and NCCL's, outside torch's allocator
CUDA_WORKSPACE_BYTES = 96 * MIB  # cuBLAS's, inside it
CPU_RUNTIME_BYTES = 32 * MIB  # what a process gains once it trains: kernels' code and buffers, gloo


def free_host_memory() -> int:
    return min(memory_budget(), psutil.virtual_memory().available)


def cpu_overhead(resident_bytes: int) -> int:
    """Of a CPU worker that has this much resident without its model. Rounded, so that plans repeat."""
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
    speed: float = 1.0,
    host: str = "",
) -> Device:
    """`free_bytes` is this worker's part of what its device has free; `cpu_neighbours` counts itself."""
    is_cpu, section = spec.device == "cpu", config.distributed
    # Shared pages count in full towards each process's resident size, and so towards a cap.
    shares = is_cpu and section.shared_memory and spec.memory_bytes is None and section.policy != "el-che"
    return Device(
        name=name,
        memory_bytes=spec.memory_bytes or free_bytes,
        overhead_bytes=overhead_bytes,
        built_bytes=built_bytes if is_cpu else 0,
        is_cpu=is_cpu,
        half=native_half if spec.precision == "auto" else spec.precision != "fp32",
        speed=1.0 if section.policy == "ddp" else speed / spec.slowdown,
        micro_batch_size=spec.micro_batch_size,
        optional=section.workers == "auto" and not is_cpu,
        host=host,
        host_memory_bytes=host_bytes,
        shared_by=cpu_neighbours if shares else 1,
        failed=spec.failed_role,
    )

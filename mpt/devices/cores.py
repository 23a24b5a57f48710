"""How much of the CPU this process may really use."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from mpt.devices.system import read_text

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> list[int]:
    """One logical CPU for each physical core in this process's affinity mask."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(psutil.cpu_count(logical=False) or os.cpu_count() or 1))
    return one_per_core(sorted(os.sched_getaffinity(0)), root)


def core_budget(root: Path = _ROOT) -> int:
    """The number of compute threads worth running. Threads beyond a container's quota are throttled."""
    cores, quota = len(usable_cores(root)), cpu_quota(root)
    return cores if quota is None else max(1, min(cores, int(quota)))


def one_per_core(cpus: Sequence[int], root: Path = _ROOT) -> list[int]:
    """Drop hyper-threads, which share their core's arithmetic units."""
    first: dict[str, int] = {}
    for cpu in cpus:
        siblings = read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first.setdefault(siblings or str(cpu), cpu)
    return list(first.values())


def cpu_quota(root: Path = _ROOT) -> float | None:
    """The tightest cgroup limit, in cores, under cgroup v1 or v2."""
    limits = []
    for folder in _cgroups(root, "cpu"):
        quota, _, period = read_text(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) / int(period))
    return min(limits, default=None)


def memory_budget(root: Path = _ROOT) -> int:
    """The machine's memory in bytes, or a cgroup's limit if that is lower."""
    limits = [
        read_text(folder / name)
        for folder in _cgroups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the limit."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))

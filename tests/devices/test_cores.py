import os

import pytest

from mpt.devices.cores import core_budget, cpu_quota, memory_budget, one_per_core, usable_cores
from tests.support.hardware import write_tree

V1 = "4:memory:/job\n2:cpu,cpuacct:/job\n0::/\n"
V2 = "0::/slice/job\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        (V2, {"slice/job/cpu.max": "250000 100000\n"}, 2.5),
        (V2, {"slice/job/cpu.max": "max 100000\n"}, None),
        (V2, {"slice/job/cpu.max": "800000 100000\n", "slice/cpu.max": "50000 100000\n"}, 0.5),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, None),
        # A container is told its path on the host, and has that group mounted as the root.
        (V1, {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("", {}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, cgroup, files, quota):
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(write_tree(tmp_path, {"proc/self/cgroup": cgroup})) == quota


def test_a_small_container_gets_one_thread_and_its_own_memory_limit(tmp_path):
    write_tree(tmp_path / "sys/fs/cgroup", {"cpu.max": "50000 100000", "memory.max": "1048576"})
    write_tree(tmp_path, {"proc/self/cgroup": V2})
    assert (core_budget(tmp_path), memory_budget(tmp_path)) == (1, 1048576)


def test_hyper_threads_count_once(tmp_path):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 2},{cpu % 2 + 2}" for cpu in range(4)}
    write_tree(tmp_path / "sys/devices/system/cpu", siblings)
    assert one_per_core([0, 1, 2, 3], tmp_path) == [0, 1]
    assert one_per_core([1, 2, 3], tmp_path) == [1, 2]


def test_only_cores_in_the_affinity_mask_are_usable(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {9, 4, 6}, raising=False)
    assert (usable_cores(tmp_path), core_budget(tmp_path)) == ([4, 6, 9], 3)

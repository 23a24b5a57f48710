"""What the launcher gives a GPU worker, and what it says when one ends before its first step."""

import os
import platform
import subprocess
import sys

import pytest

from mpt.launch.root_cause import hang_cause, root_cause
from mpt.launch.watchdog import Watchdog
from mpt.launch.workers.state import GroupState, WorkerState
from mpt.launch.workers.torchrun import ALLOCATOR, SMALL_KERNEL_CACHE, entry_script
from mpt.worker.heartbeat import Phase
from tests.support.oracle import job


@pytest.mark.parametrize(
    ("phase", "helps"), [(Phase.LOADING, False), (Phase.EXEMPT, True), (Phase.WORKING, True)]
)
def test_a_smaller_micro_batch_is_advised_only_where_it_can_help(phase, helps):
    ended = root_cause([GroupState(workers=[WorkerState(rank=0, gone=True, exit_code=-9, phase=phase)])])
    assert ("micro_batch_size" in ended.message) == helps


@pytest.mark.parametrize(("phase", "hung"), [(Phase.LOADING, False), (Phase.CONNECTING, True)])
def test_loading_may_take_any_time_but_starting_nccl_may_not(phase, hung):
    workers, watchdog = [WorkerState(rank=rank, phase=phase) for rank in range(2)], Watchdog(3)
    assert any(watchdog.is_hung(workers, now) for now in range(9)) == hung
    if hung:
        assert "distributed.backend=gloo" in hang_cause([GroupState(workers=workers)], 3).message


def test_batches_of_new_shapes_do_not_fill_memory_with_kernels():
    script = """
import torch
weight = torch.ones(64, 64).bfloat16()
for rows in [*range(64, 400), 64]:
    if rows == 64:
        print("first shape", flush=True)
    torch.ones(rows, 64).bfloat16() @ weight
"""
    environment = os.environ | SMALL_KERNEL_CACHE | {"ONEDNN_VERBOSE": "profile_create"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    if "cache_miss" not in output:
        pytest.skip("this CPU has no bf16 kernels")
    assert "cache_miss" in output.split("first shape")[-1]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_cpu_workers_tensors_reuse_each_others_room():
    script = """
import resource, torch
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before, kept = peak(), []
for _ in range(40):
    passing = torch.ones(2**21)
    kept.append(torch.ones(2**19))
    del passing
print((peak() - before) // 1024)
"""
    grown = subprocess.check_output([sys.executable, "-c", script], env=os.environ | ALLOCATOR)
    assert int(grown) < 160  # MiB, of which 80 are kept


@pytest.mark.parametrize(
    ("rank", "inherited", "expected"),
    [(0, {}, ""), (1, {}, str(2**30)), (1, {"MALLOC_TRIM_THRESHOLD_": "7"}, "7")],
    ids=["gpu", "cpu", "the-users-own"],
)
def test_only_cpu_workers_keep_freed_memory(pool, tmp_path, rank, inherited, expected):
    given = pool.job(job(distributed={"workers": ["cuda:0", "cpu"]}), tmp_path / "run")
    script = entry_script(inherited, given, ["/bin/sh", "-c", "printf %s $MALLOC_TRIM_THRESHOLD_"])
    environment = {**inherited, "MPT_SCRATCH": str(tmp_path), "LOCAL_RANK": str(rank)}
    subprocess.run(["/bin/sh", "-c", script], env=environment, check=True)
    assert (tmp_path / f"output-{rank}").read_text() == expected

import sys
import time

import psutil
import pytest
import torch

from mpt.devices.local import device_for, is_out_of_memory
from mpt.errors import InputError
from mpt.memory.caps import resident_limit
from mpt.memory.isolated import in_child

MIB = 2**20


def can_allocate(size, device="cpu"):
    try:
        torch.ones(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        assert is_out_of_memory(error)
        return False
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_allocation_past_a_cpu_workers_cap_fails_as_on_a_full_gpu():
    def attempts():
        with resident_limit(psutil.Process().memory_info().rss + 200 * MIB):
            inside = [can_allocate(size * MIB) for size in (50, 1200)]
        return inside, torch.empty(1200 * MIB, dtype=torch.uint8).numel() > 0

    assert in_child(attempts) == ([True, False], True)


@pytest.mark.cuda
def test_an_allocation_past_a_gpu_workers_cap_fails():
    device = torch.device("cuda:0")
    torch.cuda.empty_cache()
    try:
        device_for(device).limit_memory(torch.cuda.memory_reserved(device) + 200 * MIB)
        assert [can_allocate(size * MIB, device) for size in (50, 400)] == [True, False]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def test_a_child_leaves_nothing_behind_and_its_failures_are_told_apart():
    def refuse():
        raise InputError("bad")

    cache = []
    assert in_child(lambda: cache.append(1) or len(cache)) == 1
    assert cache == []
    with pytest.raises(InputError, match="bad"):
        in_child(refuse)
    with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
        in_child(lambda: 1 / 0)
    with pytest.raises(ChildProcessError, match="did not finish"):
        in_child(lambda: time.sleep(60), idle_seconds=0.05)

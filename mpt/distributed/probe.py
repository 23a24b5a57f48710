"""A few checked collectives over a backend, in a process of their own.

NCCL reads its environment variables once in a process, and a hung NCCL kernel ends reliably only with its
process. So each worker tries NCCL in a child, and starts it itself only with settings that have worked.
"""

import dataclasses
import faulthandler
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from mpt.devices.local import device_for

LIMIT_SECONDS = 30.0
MEETING_SECONDS = 120  # for every child to import torch and reach its device
# NCCL picks its protocol and its connections by the size of a message. The larger is a gradient bucket's.
_ELEMENTS = (8, 25 * 2**20 // 4)
_TIMED_OUT = "Timeout ("  # how faulthandler opens its report


@dataclass(frozen=True)
class Probe:
    """One rank's part. The ranks meet in the file `store`, or without one in torchrun's store."""

    backend: str
    device: str
    rank: int
    size: int
    name: str  # the same on every rank, and new for each probe
    store: str | None = None
    limit_seconds: float = LIMIT_SECONDS


@dataclass(frozen=True)
class Failure:
    message: str
    hung: bool = False


def run_probe(probe: Probe, variables: Mapping[str, str]) -> Failure | None:
    """Run this rank's part with these environment variables added. None if every sum was right."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(probe))]
    hung = Failure(f"it gave no answer in {probe.limit_seconds:g} s", hung=True)
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=MEETING_SECONDS + 2 * probe.limit_seconds,
        )
    except subprocess.TimeoutExpired:
        return hung
    if done.returncode == 0:
        return None
    if _TIMED_OUT in done.stderr:
        return hung
    last_lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
    return Failure(last_lines[-1].strip())


def check_collectives(device: torch.device, group: dist.ProcessGroup | None) -> None:
    """Sum and broadcast known numbers. Broken peer-to-peer copies can give wrong ones without any error."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for elements in _ELEMENTS:
        pattern = torch.arange(elements, device=device).remainder_(251).add_(1).float()
        summed, sent = pattern * (rank + 1), pattern * (rank + 1)
        dist.all_reduce(summed, group=group)
        dist.broadcast(sent, group=group, group_src=0)
        if not (torch.equal(summed, pattern * (size * (size + 1) // 2)) and torch.equal(sent, pattern)):
            raise ArithmeticError("the numbers that it delivered were wrong")


def _take_part(probe: Probe) -> None:
    device, patience = torch.device(probe.device), timedelta(seconds=MEETING_SECONDS)
    device_for(device).activate(tf32=False)
    torch.zeros(1, device=device)
    shared: dist.Store
    if probe.store:
        shared = dist.FileStore(probe.store, probe.size)
    else:
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=patience)
    store = dist.PrefixStore(probe.name, shared)
    store.set(f"ready-{probe.rank}", "")
    store.wait([f"ready-{rank}" for rank in range(probe.size)], patience)
    # This timer is a thread of C's, so it ends the process even while a call holds the GIL.
    faulthandler.dump_traceback_later(probe.limit_seconds, exit=True)
    dist.init_process_group(probe.backend, store=store, rank=probe.rank, world_size=probe.size)
    check_collectives(device, None)
    # A rank that left now could take away memory that another is still reading.
    store.set(f"done-{probe.rank}", "")
    store.wait([f"done-{rank}" for rank in range(probe.size)], patience)


if __name__ == "__main__":
    status = 0
    try:
        _take_part(Probe(**json.loads(sys.argv[1])))
    except Exception as error:
        print(f"\n{error}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # tearing NCCL down can hang too

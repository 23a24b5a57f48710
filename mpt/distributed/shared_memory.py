"""Memory and a barrier shared by the workers of one Linux host.

Neither has a name in the file system: peers reach them through /proc, so a killed run leaves nothing behind.
"""

import mmap
import os
import select
import sys
import time

import torch
from torch import Tensor

from mpt.distributed.group import Group
from mpt.errors import PeerLost

SHARED_FOLDER = "/dev/shm"
# Waking a sleeping core costs more than most waits last, above all in a virtual machine.
SPIN_SECONDS = 0.02


class SharedMemory:
    def __init__(self, memory: mmap.mmap, incoming: list[int], outgoing: list[int]) -> None:
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._used = 0
        self._incoming, self._outgoing = incoming, outgoing
        self.spins = False  # before it sleeps at a barrier: for a worker with cores of its own

    @staticmethod
    def room_for(count: int, dtype: torch.dtype = torch.float32) -> int:
        """The bytes that `take` uses for this many elements."""
        return -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE

    def take(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The next zeros. Workers that take the same sizes in the same order get the same memory."""
        start = self._used
        self._used += self.room_for(count, dtype)
        return self._bytes[start : start + count * dtype.itemsize].view(dtype)

    def barrier(self) -> None:
        """Pipes order memory on any processor, sleep while they wait, and close when a peer dies."""
        try:
            for pipe in self._outgoing:
                os.write(pipe, b".")
            if self.spins:
                self._spin()
            alive = all(os.read(pipe, 1) for pipe in self._incoming)
        except BrokenPipeError:
            alive = False
        if not alive:
            raise PeerLost("lost contact with another worker of this host")

    def _spin(self) -> None:
        deadline = time.perf_counter() + SPIN_SECONDS
        for pipe in self._incoming:
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            while not poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()

    def close(self) -> None:
        _close(self._incoming + self._outgoing)
        self._incoming, self._outgoing = [], []


def open_shared_memory(group: Group, size: int) -> SharedMemory | None:
    """On every worker, or on none: where shared memory is too small, or they cannot see each other."""
    pipes = {peer: os.pipe() for peer in range(group.size) if peer != group.rank}
    file = _reserve(size) if group.rank == 0 else None
    offers = group.gather((os.getpid(), file, {peer: ends[1] for peer, ends in pipes.items()}))
    memory, outgoing = None, []
    try:
        if offers[0][1] is not None:
            for peer in pipes:
                pid, _, inlets = offers[peer]
                outgoing.append(os.open(f"/proc/{pid}/fd/{inlets[group.rank]}", os.O_WRONLY))
            with open(f"/proc/{offers[0][0]}/fd/{offers[0][1]}", "r+b") as shared:
                memory = mmap.mmap(shared.fileno(), size)
    except OSError:
        memory = None
    everyone = all(group.gather(memory is not None))
    _close([ends[1] for ends in pipes.values()] + ([] if file is None else [file]))
    incoming = [ends[0] for ends in pipes.values()]
    if memory is None or not everyone:
        _close(incoming + outgoing)
        return None
    return SharedMemory(memory, incoming, outgoing)


def _reserve(size: int) -> int | None:
    if sys.platform != "linux":
        return None
    file = None
    try:
        file = os.open(SHARED_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        os.posix_fallocate(file, 0, size)  # a full /dev/shm would otherwise be a SIGBUS in mid-run
    except OSError:
        _close([] if file is None else [file])
        return None
    return file


def _close(files: list[int]) -> None:
    for file in files:
        os.close(file)

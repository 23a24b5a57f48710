"""Keeping state in host memory: copies that do not stall the device, and an update on all free cores."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpt.config import Config
from mpt.devices.cores import core_budget
from mpt.devices.kinds import is_host
from mpt.devices.local import device_for

_BUFFERS, _BUFFER_ELEMENTS = 2, 2**23


class Staging:
    """Copies flat fp32 tensors between a device and its host, through pinned buffers.

    The host works on one buffer while the other is on its way. The state itself is not pinned, since torch
    rounds each pinned tensor up to a power of two, which could double the host's memory.
    """

    def __init__(self, device: torch.device, largest: int) -> None:
        self._device, self._elements = device_for(device), max(1, min(largest, _BUFFER_ELEMENTS))
        self._free = [torch.empty(self._elements, dtype=torch.float32).pin_memory() for _ in range(_BUFFERS)]
        self._busy: deque[tuple[Any, Tensor, Tensor | None]] = deque()  # an event, a buffer, and its sum

    def upload(self, destination: Tensor, source: Tensor) -> Tensor:
        for there, here, buffer in self._pieces(destination, source):
            there.copy_(buffer[: len(here)].copy_(here), non_blocking=True)
            self._busy.append((self._device.record_event(), buffer, None))
        return destination

    def add(self, total: Tensor, source: Tensor) -> None:
        """Add a tensor on the device to `total` on the host, which is complete after `finish`."""
        for there, here, buffer in self._pieces(source, total):
            buffer[: len(there)].copy_(there, non_blocking=True)
            self._busy.append((self._device.record_event(), buffer, here))

    def finish(self) -> None:
        while self._busy:
            self._settle_oldest()

    def _pieces(self, on_device: Tensor, on_host: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for there, here in zip(on_device.split(self._elements), on_host.split(self._elements), strict=True):
            if not self._free:
                self._settle_oldest()
            yield there, here, self._free.pop()

    def _settle_oldest(self) -> None:
        event, buffer, total = self._busy.popleft()
        event.synchronize()
        if total is not None:
            total += buffer[: len(total)]
        self._free.append(buffer)


def update_threads(config: Config, offloaded: bool) -> int | None:
    """Return the threads for an update on the host, or None where the worker's own number stands."""
    workers = config.distributed.workers
    listed = workers if isinstance(workers, list) else []
    if not offloaded or any(each.threads or is_host(each.device) for each in listed):
        return None
    # A GPU worker has few threads, to leave cores to the loaders, which have little to do during an update.
    return max(torch.get_num_threads(), core_budget() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextlib.contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    if threads is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)

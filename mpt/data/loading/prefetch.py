"""Batches on their way from a source to a device."""

import atexit
import itertools
import math
from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from mpt.data.batches import map_tensors, upload
from mpt.data.loading.loader import Loader
from mpt.data.source import Source
from mpt.devices.local import device_for

BATCHES_AHEAD = 2  # for each loader process
MAX_LOADERS = 8
HANDOVER_SECONDS = 1e-3  # about what it costs to pass a batch between processes


class Prefetcher:
    """First in, first out: `push` asks for a batch, and `pop` returns the oldest one, on the device."""

    def __init__(self, source: Source, device: torch.device, workers: int) -> None:
        self._source = source
        self._device = device_for(device)
        self._stream = self._device.new_stream()
        if source.size is None:
            workers = min(workers, 1)  # each loader of a stream would have to read all of it
        self._loaders: list[Loader] = []
        self.prefetches = workers > 0
        if self.prefetches:
            # At exit, multiprocessing would wait for ever on processes that ignore its SIGTERM.
            atexit.register(self.close)
        for _ in range(workers):
            self._loaders.append(Loader(source, device if self._stream else None))
        self._turns = itertools.cycle(self._loaders)
        self._asked: deque[tuple[np.ndarray, int]] = deque()
        self._loading: deque[Future[Any]] = deque()
        self._staged: Future[Any] | None = None

    def push(self, indices: np.ndarray, epoch: int) -> None:
        self._asked.append((indices, epoch))
        self._load_ahead()

    def stage(self) -> bool:
        """Start copying the oldest batch to the GPU, beside the work that is queued there, if it is ready."""
        if self.prefetches:
            ready = bool(self._loading) and self._loading[0].done()
        else:  # a stream is not read ahead here, since a retry needs it where it is
            ready = bool(self._asked) and self._source.size is not None
        if self._stream is None or self._staged or not ready:
            return False
        self._staged = Future()
        try:
            self._staged.set_result(self._move(self._take()))
        except Exception as error:  # it belongs to the step that pops this batch
            self._staged.set_exception(error)
        return True

    def pop(self) -> Any:
        staged, self._staged = self._staged, None
        batch = staged.result() if staged else self._move(self._take())
        if self._stream:
            self._device.current_stream().wait_stream(self._stream)
        return batch

    def close(self) -> None:
        atexit.unregister(self.close)
        while self._loaders:
            self._loaders.pop().close()

    def _take(self) -> Any:
        if not self.prefetches:
            return self._source.fetch(*self._asked.popleft())
        oldest = self._loading.popleft()
        self._load_ahead()
        return oldest.result()

    def _load_ahead(self) -> None:
        while self._asked and len(self._loading) < BATCHES_AHEAD * len(self._loaders):
            self._loading.append(next(self._turns).submit(*self._asked.popleft()))

    def _move(self, batch: Any) -> Any:
        target = self._device.torch_device
        if self._stream is None:
            return batch if self._device.is_host else map_tensors(lambda t: t.to(target), batch)
        compute = self._device.current_stream()

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            moved = upload(tensor, target, pin=True)
            moved.record_stream(compute)
            return moved

        with self._device.using_stream(self._stream):
            return map_tensors(copy, batch)


def choose_loader_workers(source: Source, fetch_seconds: float, step_seconds: float, spare_cores: int) -> int:
    """Enough loader processes to hide the fetch behind the step, where that gains anything."""
    if source.in_memory or spare_cores < 1 or fetch_seconds < max(HANDOVER_SECONDS, 0.05 * step_seconds):
        return 0
    if source.size is None:
        return 1
    needed = math.ceil(1.25 * fetch_seconds / max(step_seconds, HANDOVER_SECONDS))
    return min(needed, spare_cores, MAX_LOADERS)

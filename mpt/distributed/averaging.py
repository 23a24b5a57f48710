"""Averaging the replicas' weights by work done, at once or behind the next window's compute."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from mpt.devices.local import device_for
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.reducer import Reducer
from mpt.distributed.step_stats import Column, StepStats

# A late average corrects a gap that the replica has partly closed by itself. Applied in full it overshoots.
LATE_DAMPING = 0.5
_DRIFT_SAMPLES = 4096


class Averager:
    """Each replica is weighted by `Column.WORK`: the samples that it has trained on since the last sync."""

    def __init__(self, reducer: Reducer, weights: Tensor, buffers: LiveBuffers) -> None:
        self._reducer, self.transport = reducer, reducer.name
        self.drift = 0.0  # this replica's distance from the last average, relative to the weights' norm
        self.transfer_seconds = 0.0  # what the last sum took, hidden or not
        self._weights, self._buffers = weights, buffers
        self._probe = slice(None, None, max(1, len(weights) // _DRIFT_SAMPLES) | 1)
        self._sent: Tensor | None = None
        self._pending: Future[np.ndarray] | None = None
        self._thread = ThreadPoolExecutor(1, "mpt-sync")
        self._device = device_for(weights.device)
        self._stream = self._device.new_stream()

    def average(self, stats: StepStats) -> np.ndarray:
        """Replace the weights with the average, and return every worker's statistics."""
        self._load(stats)
        table = self._sum(stats)
        if total := table[:, Column.WORK].sum():
            self._measure_drift(self._weights, total)
            torch.mul(self._reducer.payload, 1 / total, out=self._weights)
            self._buffers.write(self._reducer.buffers, total)
        return table

    def send(self, stats: StepStats) -> None:
        """Start averaging the weights as they are now, and go on training."""
        if self._sent is None:
            self._sent = torch.empty_like(self._weights)
        self._sent.copy_(self._weights)
        self._load(stats)
        if self._stream:
            self._stream.wait_stream(self._device.current_stream())
        self._pending = self._thread.submit(self._sum_in_background, stats)

    def receive(self) -> np.ndarray:
        """Wait for what `send` started, and move the weights by their distance from that average."""
        assert self._pending and self._sent is not None
        table, self._pending = self._pending.result(), None
        if total := table[:, Column.WORK].sum():
            self._measure_drift(self._sent, total)
            self._weights.sub_(self._sent.sub_(self._reducer.payload, alpha=1 / total), alpha=LATE_DAMPING)
            if self._buffers.size:
                # Half way to the average itself: adding a stale difference could make a variance negative.
                self._buffers.write(self._buffers.read() + self._reducer.buffers / total, 2)
        return table

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._reducer.close()

    def _load(self, stats: StepStats) -> None:
        work = stats.row[Column.WORK]
        self._buffers.read_weighted(work, self._reducer.buffers)
        if work:
            torch.mul(self._weights, work, out=self._reducer.payload)
        else:
            self._reducer.payload.zero_()  # 0 × NaN is NaN

    def _sum(self, stats: StepStats) -> np.ndarray:
        start = time.perf_counter()
        table = self._reducer.reduce(stats).table
        self.transfer_seconds = time.perf_counter() - start
        return table

    def _sum_in_background(self, stats: StepStats) -> np.ndarray:
        # The sum's read-back synchronises this stream, so its result is whole when `receive` sees it.
        with self._device.as_current(), self._device.using_stream(self._stream):
            return self._sum(stats)

    def _measure_drift(self, replica: Tensor, total: float) -> None:
        """From a fixed sample of the weights, which costs nothing beside the sum."""
        own, summed = torch.stack([replica[self._probe], self._reducer.payload[self._probe]]).cpu().numpy()
        mean = summed / total
        gap = own - mean
        self.drift = math.sqrt(float(gap @ gap) / (float(mean @ mean) or 1.0))

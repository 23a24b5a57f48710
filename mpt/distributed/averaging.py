"""Averaging the replicas' weights by work done, at once or behind the next window's compute."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.link import Link
from mpt.distributed.post import Post

# A late average corrects a gap that the replica has partly closed by itself. Applied in full it overshoots.
LATE_DAMPING = 0.5
_DRIFT_SAMPLES = 4096


class Averager:
    """`work` is a column of the post: the samples behind each replica, which weigh it in the average."""

    def __init__(self, link: Link, weights: Tensor, buffers: LiveBuffers, work: int) -> None:
        self.link = link
        self.drift = 0.0  # this replica's distance from the last average, relative to the weights' norm
        self.transfer_seconds = 0.0  # what the last sum took, hidden or not
        self._weights, self._buffers, self._work = weights, buffers, work
        self._probe = slice(None, None, max(1, len(weights) // _DRIFT_SAMPLES) | 1)
        self._sent: Tensor | None = None
        self._pending: Future[np.ndarray] | None = None
        self._thread = ThreadPoolExecutor(1, "mpt-sync")
        self._stream = None if weights.is_cpu else torch.cuda.Stream(weights.device)

    def average(self, post: Post) -> np.ndarray:
        """Replace the weights with the average, and return every worker's post."""
        self._load(post)
        table = self._sum(post)
        if total := table[:, self._work].sum():
            self._measure_drift(self._weights, total)
            torch.mul(self.link.payload, 1 / total, out=self._weights)
            self._buffers.write(self.link.buffers, total)
        return table

    def send(self, post: Post) -> None:
        """Start averaging the weights as they are now, and go on training."""
        if self._sent is None:
            self._sent = torch.empty_like(self._weights)
        self._sent.copy_(self._weights)
        self._load(post)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._weights.device))
        self._pending = self._thread.submit(self._sum_aside, post)

    def receive(self) -> np.ndarray:
        """Wait for what `send` started, and move the weights by their distance from that average."""
        assert self._pending and self._sent is not None
        table, self._pending = self._pending.result(), None
        if total := table[:, self._work].sum():
            self._measure_drift(self._sent, total)
            self._weights.sub_(self._sent.sub_(self.link.payload, alpha=1 / total), alpha=LATE_DAMPING)
            if self._buffers.size:
                # Half way to the average itself: adding a stale difference could make a variance negative.
                self._buffers.write(self._buffers.read() + self.link.buffers / total, 2)
        return table

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.link.close()

    def _load(self, post: Post) -> None:
        work = post.row[self._work]
        for source, destination in (
            (self._weights, self.link.payload),
            (self._buffers.read(), self.link.buffers),
        ):
            if work:
                torch.mul(source, work, out=destination)
            else:
                destination.zero_()  # 0 × NaN is NaN

    def _sum(self, post: Post) -> np.ndarray:
        start = time.perf_counter()
        table = self.link.sum(post, None).table
        self.transfer_seconds = time.perf_counter() - start
        return table

    def _sum_aside(self, post: Post) -> np.ndarray:
        if self._stream is None:
            return self._sum(post)
        # The sum's read-back synchronises this stream, so its result is whole when `receive` sees it.
        with torch.cuda.device(self._weights.device), torch.cuda.stream(self._stream):
            return self._sum(post)

    def _measure_drift(self, replica: Tensor, total: float) -> None:
        """From a fixed sample of the weights, which costs nothing beside the sum."""
        own, summed = torch.stack([replica[self._probe], self.link.payload[self._probe]]).cpu().numpy()
        mean = summed / total
        gap = own - mean
        self.drift = math.sqrt(float(gap @ gap) / (float(mean @ mean) or 1.0))

"""Summing through shared memory, between the CPU workers of one host."""

import time
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mpt.distributed.group import Group
from mpt.distributed.reducer import BufferSizes, Reduced, Reducer
from mpt.distributed.shared_memory import SharedMemory
from mpt.distributed.step_stats import StepStats

# Elements summed at a time, so that they are still in the cache for the norm and the copy out.
_CHUNK = 1 << 16
_SPAN_STEP = 1 << 10


def bytes_needed(sizes: BufferSizes, workers: int) -> int:
    """How much shared memory a reducer takes."""
    room = SharedMemory.room_for
    stats = room(workers * (sizes.stats + 1), torch.float64)
    return workers * room(sizes.payload) + room(workers * sizes.buffers) + stats


class SharedReduceScatter(Reducer):
    """Each worker sums one span of everybody's payload. Afterwards only `payload[span]` holds the total."""

    name = "shared memory"

    def __init__(self, group: Group, sizes: BufferSizes, memory: SharedMemory, delay: float = 0.0) -> None:
        self._memory, self._delay, self._rank = memory, delay, group.rank
        self._peers = [memory.take(sizes.payload) for _ in range(group.size)]
        self.payload = self._peers.pop(group.rank)
        self.buffers = torch.zeros(sizes.buffers, dtype=torch.float32)
        self._all_buffers = memory.take(group.size * sizes.buffers).view(group.size, sizes.buffers)
        numbers = memory.take(group.size * (sizes.stats + 1), torch.float64).numpy()
        self._squares, self._table = numbers[: group.size], numbers[group.size :].reshape(group.size, -1)
        self.span = slice(None)
        self.divide_work([1] * group.size)

    def divide_work(self, shares: Sequence[int]) -> None:
        size, total = len(self.payload), sum(shares)
        edges = [
            min(size, -(-size * done // (total * _SPAN_STEP)) * _SPAN_STEP)
            for done in accumulate(shares, initial=0)
        ]
        span = slice(edges[self._rank], edges[self._rank + 1])
        if span != self.span:
            self.span = span
            parts = (payload[span].split(_CHUNK) for payload in (self.payload, *self._peers))
            self._chunks = list(zip(*parts, strict=True))

    def reduce(self, stats: StepStats, *, with_norm: bool = False) -> Reduced:
        self._table[self._rank] = stats.row
        if len(self.buffers):
            self._all_buffers[self._rank] = self.buffers
        self.barrier()
        table = self._table.copy()
        if len(self.buffers):
            torch.sum(self._all_buffers, dim=0, out=self.buffers)
        squares = 0.0
        for own, *others in self._chunks:
            self._sum_chunk(own, others)
            if with_norm:
                squares += own.dot(own).item()
        self._squares[self._rank] = squares
        if self._delay:
            time.sleep(self._delay)
        self.barrier()
        return Reduced(table, float(self._squares.sum()))

    def barrier(self) -> None:
        self._memory.barrier()

    def close(self) -> None:
        self._memory.close()

    def _sum_chunk(self, own: Tensor, others: list[Tensor]) -> None:
        for other in others:
            own.add_(other)


class SharedAllReduce(SharedReduceScatter):
    """Each worker also copies its span to the others, so that all of `payload` holds the total."""

    def _sum_chunk(self, own: Tensor, others: list[Tensor]) -> None:
        super()._sum_chunk(own, others)
        for other in others:
            other.copy_(own)

"""Summing through torch.distributed: gloo or NCCL."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from mpt.distributed.backend import Backend
from mpt.distributed.group import Group, as_peer_lost
from mpt.distributed.reducer import BufferSizes, Reduced, Reducer, sum_of_squares
from mpt.distributed.step_stats import StepStats


@dataclass(frozen=True)
class Bucket:
    parameters: range
    span: slice


def cut_buckets(offsets: Sequence[int], positions: Sequence[int], elements: int) -> list[Bucket]:
    """Runs of neighbouring parameters, in the order that a backward pass is likely to finish them.

    `positions` gives each parameter's place in the model, where the last ones finish first.
    """
    buckets, first = [], 0
    for last in range(1, len(offsets)):
        if offsets[last] - offsets[first] >= elements or last == len(offsets) - 1:
            buckets.append(Bucket(range(first, last), slice(offsets[first], offsets[last])))
            first = last
    return sorted(buckets, key=lambda bucket: -min(positions[index] for index in bucket.parameters))


class CollectiveReducer(Reducer):
    """One all-reduce a sync, or with `buckets` several that start during the backward pass.

    Buckets start in one order on every worker, whatever gradients each one has.
    """

    def __init__(
        self,
        group: Group,
        sizes: BufferSizes,
        device: torch.device,
        *,
        backend: Backend | None = None,
        buckets: Sequence[Bucket] = (),
        delay: float = 0.0,
    ) -> None:
        lengths = [sizes.payload, sizes.buffers, group.size * sizes.stats]
        self._all = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
        self.payload, self.buffers, table = self._all.split(lengths)
        backend = backend or Backend("gloo", group.handle)
        self.name = backend.name
        self._table = table.view(group.size, sizes.stats)
        self._rank, self._delay = group.rank, delay
        self._handle = backend.handle
        self._buckets = list(buckets) if len(buckets) > 1 else []
        self._bucket_of = {i: number for number, b in enumerate(self._buckets) for i in b.parameters}
        self._rest = self._all[sizes.payload :] if self._buckets else self._all
        self._eager = bool(self._buckets)
        self._reset()

    def mark_ready(self, index: int) -> None:
        if not self._eager:
            return
        number = self._bucket_of[index]
        if number < len(self._started):
            # Reentrant checkpointing delivers a shared weight's gradient in parts. Never start early again.
            self.needs_retry, self._eager = True, False
            return
        self._missing[number].discard(index)
        while len(self._started) < len(self._buckets) and not self._missing[len(self._started)]:
            self._start_next()

    def reduce(self, stats: StepStats, *, with_norm: bool = False) -> Reduced:
        self._table.zero_()
        stats.write(self._table[self._rank])
        while len(self._started) < len(self._buckets):
            self._start_next()
        with as_peer_lost():
            if len(self._table) > 1:  # a lone worker that offloads has no process group
                self._started.append(dist.all_reduce(self._rest, group=self._handle, async_op=True))
            for work in self._started:
                work.wait()
        self._reset()
        values = self._table.view(-1)
        if with_norm:
            values = torch.cat([values, sum_of_squares([self.payload])[None]])
        read = values.cpu().double().numpy()
        if self._delay:
            time.sleep(self._delay)
        table = read[: self._table.numel()].reshape(self._table.shape)
        return Reduced(table, float(read[-1]) if with_norm else 0.0)

    def close(self) -> None:
        """The process group is its backend's to close."""

    def _start_next(self) -> None:
        span = self._buckets[len(self._started)].span
        with as_peer_lost():
            self._started.append(dist.all_reduce(self.payload[span], group=self._handle, async_op=True))

    def _reset(self) -> None:
        self._started: list[Any] = []
        self._missing = [set(bucket.parameters) for bucket in self._buckets]
        self.needs_retry = False

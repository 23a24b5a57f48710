"""Sums through shared memory, between the CPU workers of one host."""

import time
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mpt.distributed.arena import Arena, open_arena
from mpt.distributed.group import Group
from mpt.distributed.link import Cargo, Link, Summed
from mpt.distributed.post import Post

# Elements summed at a time, so that they are still in the cache for the norm and the copy out.
_CHUNK = 1 << 16
_SPAN_STEP = 1 << 10


class SharedLink(Link):
    """Each worker sums one span of everybody's payload.

    With `copies` of weight-sized memory to share, it keeps that span and updates the one copy of the
    weights there, so the optimizer's work is divided too. Otherwise it hands the span to the others.
    """

    name = "shared memory"
    alone = False

    @classmethod
    def open(
        cls, group: Group, cargo: Cargo, *, copies: int = 0, delay: float = 0.0, spins: bool = False
    ) -> "SharedLink | None":
        size = (group.size + copies) * Arena.room_for(cargo.payload)
        size += Arena.room_for(group.size * cargo.buffers)
        size += Arena.room_for(group.size * (cargo.post + 1), torch.float64)
        arena = open_arena(group, size)
        if arena is None:
            return None
        arena.spins = spins
        return cls(group, cargo, arena, copies > 0, delay)

    def __init__(self, group: Group, cargo: Cargo, arena: Arena, sharded: bool, delay: float) -> None:
        self._arena, self._sharded, self._delay = arena, sharded, delay
        self._rank = group.rank
        payloads = [arena.take(cargo.payload) for _ in range(group.size)]
        super().__init__(payloads.pop(group.rank), torch.zeros(cargo.buffers, dtype=torch.float32))
        self._peers = payloads
        self._all_buffers = arena.take(group.size * cargo.buffers).view(group.size, cargo.buffers)
        numbers = arena.take(group.size * (cargo.post + 1), torch.float64).numpy()
        self._squares, self._posts = numbers[: group.size], numbers[group.size :].reshape(group.size, -1)
        self._own = slice(None)
        self.deal([1] * group.size)

    def weights_like(self) -> Tensor:
        return self._arena.take(len(self.payload)) if self._sharded else super().weights_like()

    def deal(self, shares: Sequence[int]) -> None:
        size, total = len(self.payload), sum(shares)
        edges = [
            min(size, -(-size * done // (total * _SPAN_STEP)) * _SPAN_STEP)
            for done in accumulate(shares, initial=0)
        ]
        own = slice(edges[self._rank], edges[self._rank + 1])
        if own != self._own:
            self._own = own
            self._chunks = list(
                zip(*(t[own].split(_CHUNK) for t in (self.payload, *self._peers)), strict=True)
            )
        if self._sharded:
            self.span = own

    def sum(self, post: Post, measured: Sequence[Tensor] | None) -> Summed:
        self._posts[self._rank] = post.row
        if len(self.buffers):
            self._all_buffers[self._rank] = self.buffers
        self._arena.barrier()
        table = self._posts.copy()
        if len(self.buffers):
            torch.sum(self._all_buffers, dim=0, out=self.buffers)
        squares = 0.0
        for own, *others in self._chunks:
            for other in others:
                own.add_(other)
            if measured:
                squares += own.dot(own).item()
            if not self._sharded:
                for other in others:
                    other.copy_(own)
        self._squares[self._rank] = squares
        if self._delay:
            time.sleep(self._delay)
        self._arena.barrier()
        return Summed(table, float(self._squares.sum()))

    def release(self) -> None:
        if self._sharded:
            self._arena.barrier()

    def close(self) -> None:
        self._arena.close()

"""Sending each gradient to the worker that owns its weight, a bucket at a time, as in ZeRO-2."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpt.distributed.collective_reducer import cut_buckets
from mpt.distributed.group import Group, as_peer_lost
from mpt.distributed.step_stats import Column
from mpt.engine.clock import Clock
from mpt.engine.state.offload import Staging
from mpt.precision.flat import FlatLayout
from mpt.precision.gradient_hooks import GradientHooks

_MOST_IN_FLIGHT = 1  # buckets on their way while the backward pass fills the next


@dataclass(frozen=True)
class OwnerBucket:
    """Parameters of one owner that travel together."""

    owner: int
    layout: FlatLayout
    span: slice  # in the owner's flat buffers


def cut_owner_buckets(
    parameters: Mapping[str, Tensor], names_by_owner: Sequence[Sequence[str]], elements: int
) -> list[OwnerBucket]:
    """Return all owners' buckets, in the order that a backward pass is likely to finish them."""
    places, buckets = {name: place for place, name in enumerate(parameters)}, []
    for owner, names in enumerate(names_by_owner):
        offsets = FlatLayout({name: parameters[name] for name in names}).offsets
        for bucket in cut_buckets(offsets, [places[name] for name in names], elements):
            layout = FlatLayout({names[index]: parameters[names[index]] for index in bucket.parameters})
            buckets.append(OwnerBucket(owner, layout, bucket.span))
    return sorted(buckets, key=lambda bucket: -min(places[name] for name in bucket.layout.names))


class OwnerGradients(GradientHooks):
    """Sums into `owned` every worker's gradients of the parameters that this worker owns.

    Another owner's bucket exists here only from its first gradient until it has been sent. Buckets are
    sent in one order on every worker, whatever gradients each one has.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        buckets: Sequence[OwnerBucket],
        owned: Tensor,
        staging: Staging | None,
        group: Group,
        handle: Any,
        clock: Clock,
    ) -> None:
        """`staging` is given where `owned` is in host memory, and the parameters are not."""
        super().__init__(list(parameters.values()))
        self._staging = staging
        self.used = np.zeros(len(parameters), dtype=bool)
        self.needs_retry = False  # a gradient came after its bucket was sent
        self._buckets, self._owned, self._group, self._handle = buckets, owned, group, handle
        self._device, self._clock = self._working[0].device, clock
        places = {name: (n, slot) for n, b in enumerate(buckets) for slot, name in enumerate(b.layout.names)}
        self._places = [places[name] for name in parameters]
        self._buffers: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._in_flight: deque[tuple[Any, OwnerBucket, Tensor]] = deque()
        self._missing: list[set[int]] = []
        self._sent = 0
        self._may_send_early = True
        self._hook()

    def zero_grad(self) -> None:
        self._finish_copies()
        self._owned.zero_()
        self._buffers.clear()
        self.used[:], self.needs_retry = False, False

    def expect(self, factor: float | Tensor, send: bool) -> None:
        """Multiply the next backward pass by `factor`. With `send`, each bucket leaves as it is completed."""
        self._set_factor(factor)
        early = send and self._may_send_early
        self._missing = [set(range(len(bucket.layout.names))) for bucket in self._buckets] if early else []

    def send_rest(self) -> None:
        """Send the buckets that have not left yet, and wait for all."""
        while self._sent < len(self._buckets):
            self._send_next()
        self._wait(0)
        self._finish_copies()
        self._sent, self._missing = 0, []

    def _add(self, index: int, gradient: Tensor) -> None:
        number, slot = self._places[index]
        if number < self._sent:
            # Reentrant checkpointing delivers a shared weight's gradient in parts. Never send early again.
            self.needs_retry, self._may_send_early = True, False
            return
        self.used[index] = True
        self._add_scaled(self._buffer(number)[1][slot], gradient)
        if self._missing:
            self._missing[number].discard(slot)
            while self._sent < len(self._buckets) and not self._missing[self._sent]:
                self._send_next()

    def _buffer(self, number: int) -> tuple[Tensor, list[Tensor]]:
        if number not in self._buffers:
            bucket = self._buckets[number]
            if bucket.owner == self._group.rank and not self._staging:
                flat = self._owned[bucket.span]
            else:
                flat = torch.zeros(bucket.layout.size, dtype=torch.float32, device=self._device)
            self._buffers[number] = flat, bucket.layout.views(flat)
        return self._buffers[number]

    def _send_next(self) -> None:
        bucket, (flat, _) = self._buckets[self._sent], self._buffer(self._sent)
        del self._buffers[self._sent]
        self._clock.work(Column.COMPUTE)
        work = None
        if self._group.size > 1:
            with as_peer_lost():
                work = dist.reduce(flat, self._group.ranks[bucket.owner], group=self._handle, async_op=True)
        self._in_flight.append((work, bucket, flat))
        self._sent += 1
        self._wait(_MOST_IN_FLIGHT)

    def _wait(self, most_in_flight: int) -> None:
        while len(self._in_flight) > most_in_flight:
            work, bucket, flat = self._in_flight.popleft()
            if work:
                with self._clock.syncing(), as_peer_lost():
                    work.wait()
            if bucket.owner == self._group.rank and self._staging:
                self._staging.add(self._owned[bucket.span], flat)

    def _finish_copies(self) -> None:
        if self._staging:
            self._staging.finish()

"""Sending tensors of any shape between neighbouring pipeline stages, while both compute.

They travel through the host and gloo, which every pair of devices has. A step sends only what one block
hands to the next, so a faster transport would gain little.
"""

import random
import threading
from collections.abc import Callable, Sequence
from queue import Queue

import torch
import torch.distributed as dist
from torch import Tensor

from mpt.distributed.group import Group, as_peer_lost

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_DIMS = 8
_TENSOR, _NOTHING, _CLOSE = range(3)

Message = tuple[Tensor | None, float]
"""A tensor on the host, which keeps its `requires_grad`, and a number that goes with it."""


class StageLink:
    """Both directions between this worker and one neighbour. A thread serves each."""

    def __init__(self, group: Group, peer: int, tag: int) -> None:
        self._peer, self._handle, self._tag = group.ranks[peer], group.handle, tag
        # Enough for all the passes that a schedule has under way, so that only validation ever fills them.
        self._outgoing: Queue[Message | None] = Queue(2 * group.size)
        self._incoming: Queue[Message | None] = Queue(2 * group.size)
        self._error: Exception | None = None
        self._threads = [self._serve(self._send_all), self._serve(self._receive_all)]

    @classmethod
    def to_neighbours(
        cls, group: Group, ranks: Sequence[int]
    ) -> tuple["StageLink | None", "StageLink | None"]:
        """Return the links to those before and after this worker in `ranks`. All workers call it alike."""
        tag, place = group.broadcast(random.SystemRandom().randrange(1, 2**30)), ranks.index(group.rank)
        before = cls(group, ranks[place - 1], tag) if place else None
        after = cls(group, ranks[place + 1], tag) if place + 1 < len(ranks) else None
        return before, after

    def send(self, tensor: Tensor | None, number: float = 0.0) -> None:
        if tensor is not None:
            copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            tensor = copy.requires_grad_(tensor.requires_grad)
        self._outgoing.put((tensor, number))
        if self._error:
            raise self._error

    def receive(self) -> Message:
        if (message := self._incoming.get()) is None:
            raise self._error or EOFError("the neighbouring stage has closed its link")
        return message

    def close(self) -> None:
        """End the threads. The neighbour closes its end too."""
        self._outgoing.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._error = error
                self._incoming.put(None)
                while work == self._send_all and self._outgoing.get():  # so that no sender waits for room
                    pass

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def _send_all(self) -> None:
        while message := self._outgoing.get():
            tensor, number = message
            if tensor is None:
                self._send_header([_NOTHING, number])
            else:
                form = [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.ndim, *tensor.shape]
                self._send_header([_TENSOR, number, *form])
                self._move(dist.send, tensor.detach())
        self._send_header([_CLOSE])

    def _receive_all(self) -> None:
        while True:
            self._move(dist.recv, header := torch.empty(5 + _MOST_DIMS, dtype=torch.float64))
            kind, number, *form = header.tolist()
            if kind == _CLOSE:
                return
            tensor = None
            if kind == _TENSOR:
                dtype, requires_grad, ndim, *shape = map(int, form)
                self._move(dist.recv, tensor := torch.empty(shape[:ndim], dtype=_DTYPES[dtype]))
                tensor.requires_grad_(bool(requires_grad))
            self._incoming.put((tensor, number))

    def _send_header(self, values: list[float]) -> None:
        self._move(
            dist.send, torch.tensor(values + [0] * (5 + _MOST_DIMS - len(values)), dtype=torch.float64)
        )

    def _move(self, call: Callable[..., object], tensor: Tensor) -> None:
        if tensor.numel():
            with as_peer_lost():
                call(tensor.reshape(-1).view(torch.uint8), self._peer, self._handle, self._tag)


def sum_among(group: Group, ranks: Sequence[int], tensor: Tensor) -> None:
    """Sum a dense fp32 tensor over some of the workers, in place. Each of those calls it."""
    for piece in tensor.as_strided((tensor.numel(),), (1,)).split(2**22):
        total, first, others = piece.cpu(), group.ranks[ranks[0]], [group.ranks[each] for each in ranks[1:]]
        with as_peer_lost():
            if group.rank != ranks[0]:
                dist.send(total, first, group.handle)
                dist.recv(total, first, group.handle)
            else:
                part = torch.empty_like(total)
                for other in others:
                    dist.recv(part, other, group.handle)
                    total.add_(part)
                for other in others:
                    dist.send(total, other, group.handle)
        piece.copy_(total)

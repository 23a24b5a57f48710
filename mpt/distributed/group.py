"""The workers of one run, and their rare exchanges: at set-up, validation and checkpoints."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mpt.checkpoint.tensors import LazyTensor
from mpt.distributed.serialization import deserialize, serialize
from mpt.errors import PeerLost

T = TypeVar("T")
_PIECE_ELEMENTS = 2**24  # a GPU's flat buffer passes through the host in pieces of this size


@contextmanager
def as_peer_lost() -> Iterator[None]:
    """Mark a failed collective as another worker's fault, so that the launcher reports that one."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # this worker's own: a failed kernel is reported by whichever CUDA call comes next
    except (RuntimeError, OSError) as error:
        raise PeerLost(f"lost contact with another worker: {error}") from error


def lone_group() -> Any:
    """A process group of this worker alone, made once.

    torch names a new group by counting the earlier ones. So processes that take one run after another must
    all call this first, or a run on one of them would leave it unable to meet the others in a new group.
    """
    if not dist.is_initialized():
        # Even alone gloo listens, and by default wherever the host's name resolves.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return _lone_group_within(dist.group.WORLD)


@cache
def _lone_group_within(world: Any) -> Any:
    return dist.new_group([dist.get_rank(world)], use_local_synchronization=True)


class Group:
    """All ranks of the default gloo group, or some of them. With one worker nothing is ever sent.

    Values travel as `serialization.py` encodes them, never as pickles.
    Every rank of the default group must construct a subset, members or not.
    """

    def __init__(self, ranks: list[int] | None = None) -> None:
        joined = dist.is_initialized()
        world, own = (dist.get_world_size(), dist.get_rank()) if joined else (1, 0)
        self.ranks = list(range(world)) if ranks is None else ranks
        self.size = len(self.ranks)
        self.rank = self.ranks.index(own) if own in self.ranks else -1
        self.handle: Any = dist.new_group(self.ranks) if 1 < self.size < world else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        own = serialize(value)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(own)], device="cpu"))]
        messages = self._all_gather(torch.frombuffer(own.ljust(max(sizes)), dtype=torch.uint8))
        return [deserialize(each[:size].numpy().data) for each, size in zip(messages, sizes, strict=True)]

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(own) for _ in range(self.size)]
        with as_peer_lost():
            dist.all_gather(tensors, own, group=self.handle)
        return tensors

    def gather_integers(self, value: int) -> list[int]:
        """Like `gather`, in one collective."""
        values = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        values[self.rank] = value
        if self.size > 1:
            with as_peer_lost():
                dist.all_reduce(values, group=self.handle)
        return values.tolist()

    def barrier(self) -> None:
        if self.size > 1:
            with as_peer_lost():
                dist.barrier(group=self.handle)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        if self.size == 1:
            return value
        own = serialize(value if self.rank == 0 else None)
        size = torch.tensor([len(own)], device="cpu")
        self.broadcast_tensor(size)
        message = own if self.rank == 0 else bytearray(int(size))
        self.broadcast_tensor(torch.frombuffer(message, dtype=torch.uint8))
        return value if self.rank == 0 else deserialize(message)

    def broadcast_tensor(self, tensor: Tensor, source: int = 0) -> None:
        """Give the tensor the source rank's values, whatever its device and strides."""
        if self.size == 1 or tensor.numel() == 0:
            return
        whole = tensor.detach()
        for piece in whole.split(_PIECE_ELEMENTS) if whole.ndim == 1 else [whole]:
            staged = piece.cpu().contiguous()
            with as_peer_lost():
                dist.broadcast(_as_bytes(staged), src=self.ranks[source], group=self.handle)
            if self.rank != source:
                piece.copy_(staged)

    def collect(self, tensors: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
        """All ranks' tensors, each of which is sent to rank 0 when every rank loads it."""
        forms = self.gather({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        return {
            name: LazyTensor(
                shape, dtype, partial(self._send_to_first, rank, tensors.get(name), shape, dtype)
            )
            for rank, own in enumerate(forms)
            for name, (shape, dtype) in own.items()
        }

    def _send_to_first(
        self, source: int, own: Tensor | None, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        if self.rank == source:
            assert own is not None
            if source and own.numel():
                with as_peer_lost():
                    dist.send(_as_bytes(own.detach().cpu().contiguous()), self.ranks[0], self.handle)
            return own
        received = torch.empty(shape if self.rank == 0 else 0, dtype=dtype)
        if received.numel():
            with as_peer_lost():
                dist.recv(_as_bytes(received), self.ranks[source], self.handle)
        return received


def _as_bytes(tensor: Tensor) -> Tensor:
    """gloo carries only some dtypes, and all of them as bytes."""
    return tensor.reshape(-1).view(torch.uint8)

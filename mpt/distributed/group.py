"""The workers of one run, and their rare exchanges: at set-up, validation and checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mpt.errors import PeerLost

T = TypeVar("T")


@contextmanager
def blaming_peers() -> Iterator[None]:
    """Mark a failed collective as another worker's fault, so that the launcher reports that one."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # this worker's own: a failed kernel is reported by whichever CUDA call comes next
    except (RuntimeError, OSError) as error:
        raise PeerLost(f"lost contact with another worker: {error}") from error


class Group:
    """All ranks of the default gloo group, or some of them. With one worker nothing is ever sent.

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
        values = [value] * self.size
        if self.size > 1:
            with blaming_peers():
                dist.all_gather_object(values, value, group=self.handle)
        return values

    def barrier(self) -> None:
        if self.size > 1:
            with blaming_peers():
                dist.barrier(group=self.handle)

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            with blaming_peers():
                dist.broadcast_object_list(box, src=self.ranks[0], group=self.handle)
        return box[0]

    def overwrite(self, tensor: Tensor) -> None:
        """Give the tensor rank 0's values, whatever its device and strides."""
        if self.size == 1 or tensor.numel() == 0:
            return
        staged = tensor.detach().cpu().contiguous()
        with blaming_peers():
            dist.broadcast(_as_bytes(staged), src=self.ranks[0], group=self.handle)
        if self.rank != 0:
            tensor.detach().copy_(staged)

    def hand_over(self, tensors: Mapping[str, Tensor], source: int, destination: int) -> dict[str, Tensor]:
        """Send CPU tensors from one rank to another, which gets them back. Other ranks get nothing."""
        if source == destination or self.rank not in (source, destination):
            return dict(tensors) if self.rank == destination else {}
        with blaming_peers():
            if self.rank == source:
                forms = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
                dist.send_object_list([forms], dst=self.ranks[destination], group=self.handle)
                for tensor in tensors.values():
                    dist.send(_as_bytes(tensor.contiguous()), dst=self.ranks[destination], group=self.handle)
                return {}
            box: list[Any] = [None]
            dist.recv_object_list(box, src=self.ranks[source], group=self.handle)
            received = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in box[0].items()}
            for tensor in received.values():
                dist.recv(_as_bytes(tensor), src=self.ranks[source], group=self.handle)
            return received


def _as_bytes(tensor: Tensor) -> Tensor:
    """gloo carries only some dtypes, and all of them as bytes."""
    return tensor.reshape(-1).view(torch.uint8)

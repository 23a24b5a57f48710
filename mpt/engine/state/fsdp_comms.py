"""The collectives that FSDP2 runs for a block, made safe for workers that do unequal work.

FSDP2 assumes that every worker runs the same blocks in the same order, and exchanges wrong weights in
silence when they do not. Here each worker first announces which block it needs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.group import Group, as_peer_lost
from mpt.errors import MptError

_IDLE = -1
# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Shard:
    """This worker's rows of one parameter."""

    local: Tensor
    shape: torch.Size  # of the whole parameter

    def rows(self, workers: int) -> int:
        """How many rows each worker holds; the last ones may have fewer."""
        return -(-self.shape[0] // workers)

    def padded_bytes(self, workers: int) -> Tensor:
        missing = self.rows(workers) * self.shape[1:].numel() - self.local.numel()
        flat = self.local.reshape(-1)
        return (F.pad(flat, (0, missing)) if missing else flat).view(torch.uint8)


class BlockCollectives:
    """In training all workers must need the same block. In `independent` mode each serves the others."""

    def __init__(self, group: Group, handle: Any, device: torch.device) -> None:
        self.is_independent = False
        self._group, self._handle, self._device = group, handle, device
        self._blocks: list[tuple[str, Sequence[Shard]]] = []

    def attach(self, module: Any, name: str, shards: Sequence[Shard]) -> None:
        """Take over the collectives of a module that `fully_shard` has wrapped."""
        module.set_custom_all_gather(_AllGather(self, len(self._blocks)))
        module.set_custom_reduce_scatter(_ReduceScatter(self, len(self._blocks)))
        self._blocks.append((name, shards))

    @contextlib.contextmanager
    def independent(self) -> Iterator[None]:
        """Let each worker run any passes, or none. All workers enter it, and run no collective inside."""
        self.is_independent = True
        yield
        while wanted := self._wanted(_IDLE):
            for block in wanted:
                self._serve(block)
        self.is_independent = False

    def all_gather(self, block: int, output: Tensor, own: Tensor) -> None:
        if not self.is_independent:
            self._require_agreement(block)
        for wanted in self._wanted(block) if self.is_independent else [block]:
            if wanted == block:
                self._gather(output.view(torch.uint8), own.view(torch.uint8))
            else:
                self._serve(wanted)

    def reduce_scatter(self, block: int, output: Tensor, gradients: Tensor) -> None:
        parts = gradients.view(self._group.size, -1)
        if self.is_independent:
            # A replay asks only how large its gradients get, and whether they are finite.
            torch.amax(parts.abs(), dim=0, out=output)
            return
        self._require_agreement(len(self._blocks) + block)
        with _communicating():
            if dist.get_backend(self._handle) == "nccl":
                _reduce_scatter(output, gradients, group=self._handle)
            else:  # gloo's own reduce-scatter is an all-reduce, which sends twice as much
                received = torch.empty_like(parts)
                dist.all_to_all_single(received, parts, group=self._handle)
                torch.sum(received, dim=0, out=output)

    def finish_pass(self) -> None:
        self._require_agreement(_IDLE)

    def own_parts(self, block: int) -> list[Tensor]:
        """What this worker sends in a block's all-gather, in the order in which FSDP2 lays it out."""
        return [shard.padded_bytes(self._group.size) for shard in self._blocks[block][1]]

    def _serve(self, block: int) -> None:
        with _communicating():
            parts = self.own_parts(block)
            shape = self._group.size, sum(map(len, parts))
            output = torch.empty(shape, dtype=torch.uint8, device=self._device)
            own = output[self._group.rank]
            for place, part in zip(own.split([len(part) for part in parts]), parts, strict=True):
                place.copy_(part)
            self._gather(output.view(-1), own)

    def _gather(self, output: Tensor, own: Tensor) -> None:
        with _communicating():
            if dist.get_backend(self._handle) == "nccl":
                _all_gather(output, own, group=self._handle)
            else:  # gloo's own all-gather goes through a second buffer of the output's size
                parts = output.view(self._group.size, -1)
                parts[self._group.rank].copy_(own)
                for work in [
                    dist.broadcast(part, rank, group=self._handle, async_op=True)
                    for part, rank in zip(parts, self._group.ranks, strict=True)
                ]:
                    work.wait()

    def _wanted(self, own: int) -> list[int]:
        with _communicating():
            return sorted(set(self._group.gather_integers(own)) - {_IDLE})

    def _require_agreement(self, own: int) -> None:
        with _communicating():
            announced = self._group.gather_integers(own)
        if len(set(announced)) > 1:
            places = [
                f"rank {rank} " + ("had finished" if n == _IDLE else f"was at {self._name(n)}")
                for rank, n in enumerate(announced)
            ]
            raise MptError(
                "Under distributed.sharding: full, every worker must run the same blocks of the model in "
                f"each pass, but {' and '.join(places)}. A model that picks its blocks by the data or at "
                "random needs distributed.sharding=optimizer."
            )

    def _name(self, announced: int) -> str:
        return self._blocks[announced % len(self._blocks)][0]


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    """These collectives run inside the user's step, out of sight of whatever watches that step."""
    with _disable_current_modes(), forbidding_collectives(False), as_peer_lost():
        yield


@dataclass
class _Collective:
    collectives: BlockCollectives
    block: int

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


@dataclass
class _AllGather(_Collective):
    checked: bool = False

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        if not self.checked:
            self.checked = True
            if not _is_joined_from(input_tensor.view(torch.uint8), self.collectives.own_parts(self.block)):
                raise MptError(
                    f"distributed.sharding: full does not know how torch {torch.__version__} lays out its "
                    "shards. Use distributed.sharding=optimizer, or torch 2.13."
                )
        self.collectives.all_gather(self.block, output_tensor, input_tensor)


def _is_joined_from(whole: Tensor, parts: Sequence[Tensor]) -> bool:
    sizes = [len(part) for part in parts]
    return len(whole) == sum(sizes) and all(
        torch.equal(found.cpu(), part.cpu()) for found, part in zip(whole.split(sizes), parts, strict=True)
    )


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **_: Any) -> None:
        self.collectives.reduce_scatter(self.block, output_tensor, input_tensor)

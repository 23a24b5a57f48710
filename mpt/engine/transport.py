"""Choosing how the workers sum: through shared memory, gloo or NCCL."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mpt.config.distributed import DistributedConfig
from mpt.devices.kinds import is_host
from mpt.distributed.backend import Backend
from mpt.distributed.collective_reducer import Bucket, CollectiveReducer, cut_buckets
from mpt.distributed.group import Group
from mpt.distributed.reducer import BufferSizes, Reducer
from mpt.distributed.shared_memory import SharedMemory, open_shared_memory
from mpt.distributed.shared_reducer import SharedAllReduce, bytes_needed
from mpt.engine.profile import WorkerProfile, on_one_cpu_host
from mpt.precision.flat import FlatLayout

DDP_BUCKET_MB = 25


@dataclass(frozen=True)
class Transport:
    config: DistributedConfig
    group: Group
    backend: Backend
    device: torch.device
    profiles: Sequence[WorkerProfile]
    has_own_cores: bool

    def shared_memory(self, sizes: BufferSizes, extra_payloads: int = 0) -> SharedMemory | None:
        """Memory for a reducer and this many more buffers of its payload's size, if it can be shared."""
        if not (self.config.shared_memory and on_one_cpu_host(self.profiles)):
            return None
        size = bytes_needed(sizes, self.group.size) + extra_payloads * SharedMemory.room_for(sizes.payload)
        memory = open_shared_memory(self.group, size)
        # An overlapped sync runs beside the worker's own compute, and must not spin on its core.
        if memory and not (self.config.sync_delay or self.config.el_che.overlap is True):
            memory.spins = self.has_own_cores
        return memory

    def all_reducer(self, sizes: BufferSizes, buckets: Sequence[Bucket] = ()) -> Reducer:
        if memory := self.shared_memory(sizes):
            return SharedAllReduce(self.group, sizes, memory, self.config.sync_delay)
        return self.collective_reducer(sizes, buckets)

    def collective_reducer(self, sizes: BufferSizes, buckets: Sequence[Bucket] = ()) -> Reducer:
        return CollectiveReducer(
            self.group,
            sizes,
            self.device,
            backend=self.backend,
            buckets=buckets,
            delay=self.config.sync_delay,
        )

    def buckets(self, layout: FlatLayout, names_in_model_order: Sequence[str]) -> list[Bucket]:
        """Gradients go in buckets where an accelerator can send them while it computes."""
        if self.config.bucket_cap_mb is None and all(is_host(p.plan.device) for p in self.profiles):
            return []
        places = {name: place for place, name in enumerate(names_in_model_order)}
        return cut_buckets(
            layout.offsets, [places[name] for name in layout.names], bucket_elements(self.config)
        )


def bucket_elements(config: DistributedConfig) -> int:
    return round((config.bucket_cap_mb or DDP_BUCKET_MB) * 2**20 / 4)

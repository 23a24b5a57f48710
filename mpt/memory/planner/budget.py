"""One device's memory, and what fits in it."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mpt.memory.planner.estimate import pass_bytes, state_bytes, tensor_bytes
from mpt.memory.planner.inputs import PlannedDevice, Workload
from mpt.worker.memory_plan import Role

HEADROOM = 0.04  # of a device's memory, left for fragmentation and the estimate's own error
FRAGMENTED_SHARE = 0.2  # of a pass, wasted on top of that where the allocator has no expandable segments
HOST_HEADROOM = 0.1
CPU_PASS_TOKENS = 512  # about where a CPU stops gaining from larger passes


@dataclass(frozen=True)
class Budget:
    workload: Workload
    device: PlannedDevice
    tensors: int  # the bytes that its tensors may take

    @classmethod
    def of(cls, workload: Workload, device: PlannedDevice, retreat: float = 1.0) -> "Budget":
        """Return a device's budget. One that ran out of memory gets `retreat` times what it had then."""
        budget = cls(workload, device, round(device.memory_bytes * (1 - HEADROOM)) - device.overhead_bytes)
        if not device.can_build:
            return replace(budget, tensors=-1)
        if device.failed is None:
            return budget
        needed = tensor_bytes(workload, device, device.failed, budget.smallest_pass)
        return replace(budget, tensors=min(budget.tensors, int(retreat * needed) - 1))

    @property
    def smallest_pass(self) -> int:
        """A micro-batch size that the user set is not the planner's to lower."""
        least = max(math.ceil(self.users_limit or 0), self.workload.min_micro_batch_size)
        return min(least, self.workload.batch_size)

    @property
    def users_limit(self) -> float | None:
        lengths = self.workload.lengths
        by_tokens = lengths.per_pass / lengths.longest if lengths and lengths.per_pass else None
        return min(filter(None, (self.device.micro_batch_size, by_tokens)), default=None)

    @property
    def host_bytes(self) -> int:
        return round(self.device.host_memory_bytes * (1 - HOST_HEADROOM))

    def roles(self, base: Role) -> list[Role]:
        """Return `base` with each allowed setting of this worker's own switches, fastest first."""
        casts = self.workload.cast_model
        if not self.device.half or base.sharding != "optimizer":
            casts = casts[:1]  # half weights save nothing where the worker holds all the masters too
        recomputes = (True,) if base.streamed_blocks else self.workload.gradient_checkpointing
        return [
            replace(base, gradient_checkpointing=checkpointing, cast_model=cast)
            for checkpointing in recomputes
            for cast in casts
        ]

    def spare(self, role: Role, samples: int) -> int:
        """Return the bytes left over with a pass of `samples`; negative if it does not fit."""
        left = self.tensors - state_bytes(self.workload, self.device, role).device
        # Activations cost a trace of the model to learn, which a state that is too large spares.
        if left < 0:
            return left
        waste = 1 + FRAGMENTED_SHARE * self.device.fragments
        return left - round(waste * pass_bytes(self.workload, self.device, role, samples))

    def fits(self, role: Role) -> bool:
        return self.spare(role, self.smallest_pass) >= 0

    def fastest_role(self, base: Role) -> Role | None:
        return next(filter(self.fits, self.roles(base)), None)

    def largest_pass(self, role: Role) -> int:
        """Return the most samples that fit in one pass, up to the whole batch. `role` must fit."""
        sizes = range(self.smallest_pass, self.workload.batch_size + 1)
        return sizes[bisect.bisect_left(sizes, True, key=lambda size: self.spare(role, size) < 0) - 1]

    def in_one_pass(self, samples: int) -> float:
        """Return the largest pass that a share of `samples` should make, if memory sets no limit."""
        size, lengths = self.workload.as_longest(samples), self.workload.lengths
        if lengths and self.device.is_cpu and not lengths.per_pass:
            size = min(size, CPU_PASS_TOKENS / lengths.longest)
        return max(min(size, self.users_limit or size), self.workload.min_micro_batch_size)

    def capacity(self, role: Role, samples: int) -> float:
        """Return the share of the optimizer's state that has room. It may be above 1, or negative."""
        empty, whole = replace(role, state_share=0), replace(role, state_share=1)
        cost = state_bytes(self.workload, self.device, whole).device
        cost -= state_bytes(self.workload, self.device, empty).device
        return self.spare(empty, samples) / max(cost, 1)


Budgets = Mapping[int, Budget]  # by the device's place in the list
Roles = dict[int, Role]  # for the devices that take part

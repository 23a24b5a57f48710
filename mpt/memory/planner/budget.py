"""One device's memory, and what fits in it."""

import bisect
import math
from dataclasses import dataclass, replace

from mpt.memory.planner.estimate import pass_bytes, state_bytes, tensor_bytes
from mpt.memory.planner.inputs import Device, Workload
from mpt.worker.memory_plan import Role

HEADROOM = 0.04  # of a device's memory, left for fragmentation and the estimate's own error
HOST_HEADROOM = 0.1
CPU_PASS_TOKENS = 512  # about where a CPU stops gaining from larger passes
CHECKPOINTING_SPEED = 0.75  # it adds a forward pass to a forward and a backward one, which counts double


@dataclass(frozen=True)
class Budget:
    workload: Workload
    device: Device
    tensors: int  # the bytes that its tensors may take

    @classmethod
    def of(cls, workload: Workload, device: Device, retreat: float = 1.0) -> "Budget":
        """A device that has run out of memory gets `retreat` times what it was thought to need then."""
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
        least = max(math.ceil(self._users_limit or 0), self.workload.min_micro_batch_size)
        return min(least, self.workload.batch_size)

    @property
    def _users_limit(self) -> float | None:
        lengths = self.workload.lengths
        by_tokens = lengths.per_pass / lengths.longest if lengths and lengths.per_pass else None
        return min(filter(None, (self.device.micro_batch_size, by_tokens)), default=None)

    @property
    def host_bytes(self) -> int:
        return round(self.device.host_memory_bytes * (1 - HOST_HEADROOM))

    def roles(self, base: Role) -> list[Role]:
        """`base` with each allowed setting of this worker's own switches, fastest first."""
        casts = self.workload.cast_model
        if not self.device.half or base.sharding != "optimizer":
            casts = casts[:1]  # half weights save nothing where the worker holds all the masters too
        return [
            replace(base, gradient_checkpointing=checkpointing, cast_model=cast)
            for checkpointing in self.workload.gradient_checkpointing
            for cast in casts
        ]

    def spare(self, role: Role, samples: int) -> int:
        """The bytes left over with a pass of `samples`; negative if it does not fit."""
        left = self.tensors - state_bytes(self.workload, self.device, role).device
        # Activations cost a trace of the model to learn, which a state that is too large spares.
        return left if left < 0 else left - pass_bytes(self.workload, self.device, role, samples)

    def fits(self, role: Role) -> bool:
        return self.spare(role, self.smallest_pass) >= 0

    def fastest_role(self, base: Role) -> Role | None:
        return next(filter(self.fits, self.roles(base)), None)

    def largest_pass(self, role: Role) -> int:
        """The most samples that fit in one pass, up to the whole batch. `role` must fit."""
        sizes = range(self.smallest_pass, self.workload.batch_size + 1)
        return sizes[bisect.bisect_left(sizes, True, key=lambda size: self.spare(role, size) < 0) - 1]

    def in_one_pass(self, samples: int) -> float:
        """The largest pass that a share of `samples` is expected to make, if memory sets no limit."""
        size: float = samples
        if lengths := self.workload.lengths:
            size = samples * lengths.mean / lengths.longest
            if self.device.is_cpu and not lengths.per_pass:
                size = min(size, CPU_PASS_TOKENS / lengths.longest)
        return max(min(size, self._users_limit or size), self.workload.min_micro_batch_size)

    def capacity(self, role: Role, samples: int) -> float:
        """The share of the optimizer's state that there is room for. It may be above 1, or negative."""
        empty, whole = replace(role, state_share=0), replace(role, state_share=1)
        cost = state_bytes(self.workload, self.device, whole).device
        cost -= state_bytes(self.workload, self.device, empty).device
        return self.spare(empty, samples) / max(cost, 1)

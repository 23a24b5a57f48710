"""How long a step takes in an arrangement, from the speeds of the devices and of the link between them.

Communication counts in full, though some of it may hide behind the backward pass.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mpt.memory.planner.estimate import FP32, gathered_in_half, pass_cost
from mpt.memory.planner.inputs import PlannedDevice, Workload
from mpt.worker.memory_plan import Role

# Estimates this close count as equal, so that the noise of a timing does not change the plan.
TIE_SHARE, TIE_SECONDS = 0.03, 0.02


class Assignment(NamedTuple):
    """What one worker does in a step."""

    device: PlannedDevice
    role: Role
    pass_size: float  # in samples of the longest length
    passes: int


class StepCost(NamedTuple):
    seconds: float
    link_bytes: int  # that cross between the workers


def step_cost(workload: Workload, assignments: Mapping[int, Assignment]) -> StepCost:
    """Return the time of one step, and its traffic. Pipeline stages are listed in order."""
    workers = list(assignments.values())
    devices, role = [each.device for each in workers], workers[0].role
    seconds = [pass_seconds(workload, each.device, each.role, each.pass_size) for each in workers]
    if role.sharding == "pipeline":
        # The first pass goes through every stage, and each further one adds the time of the slowest.
        compute = sum(seconds) + (workers[0].passes - 1) * max(seconds)
    else:
        compute = _sharing_the_batch(workload, workers, seconds)
    update = max(_update_seconds(workload, each) for each in workers)
    crossing = _link_bytes(workload, workers)
    return StepCost(compute + link_seconds(workload, devices, role, crossing) + update, crossing)


def pass_seconds(workload: Workload, device: PlannedDevice, role: Role, samples: float) -> float:
    """Return the time of one forward and backward pass."""
    speeds, weights = device.speeds, workload.model.run_by(role)
    size = weights.frozen_bytes(device.half) + FP32 * weights.trainable
    # Whatever its size, a pass reads the weights each way, and adds to their gradients.
    traffic = (2 + role.gradient_checkpointing) * size + 3 * FP32 * weights.trainable
    seconds = samples * pass_cost(workload, device, role).flops(role) / speeds.flops + traffic / speeds.memory
    if role.offload == "weights" and not device.is_cpu:
        return seconds + (2 * size + FP32 * weights.trainable) * role.state_share / speeds.upload
    # A streamed block is uploaded for each direction. A card computes meanwhile, and a CPU does not.
    uploads = 2 * workload.model.streamed_bytes(role.streamed_blocks, device.half) / speeds.upload
    return seconds + uploads if device.is_cpu else max(seconds, uploads)


def all_reduce_bytes(workload: Workload, workers: int) -> int:
    return 2 * (workers - 1) * FP32 * workload.model.whole.trainable


def sums_in_shared_memory(workload: Workload, devices: Iterable[PlannedDevice]) -> bool:
    places = {(device.is_cpu, device.host) for device in devices}
    return workload.shared_memory and len(places) == 1 and places.pop()[0]


def link_seconds(workload: Workload, devices: Sequence[PlannedDevice], role: Role, crossing: int) -> float:
    """Return how long the workers take to exchange `crossing` bytes. Pairs of them do so side by side."""
    speed = workload.link_speed
    if role.sharding == "none" and workload.syncs_rarely:
        return 0.0
    if role.sharding == "none" and sums_in_shared_memory(workload, devices):
        speed = min(device.speeds.host for device in devices) / 2
    return crossing * 2 / len(devices) / speed


def _sharing_the_batch(workload: Workload, workers: Sequence[Assignment], seconds: Sequence[float]) -> float:
    for_one = [
        workload.as_longest(1) * time / each.pass_size for each, time in zip(workers, seconds, strict=True)
    ]
    if workload.equal_shares:
        return -(-workload.batch_size // len(workers)) * max(for_one)
    return max(workload.batch_size / sum(1 / max(time, 1e-12) for time in for_one), min(for_one))


def _update_seconds(workload: Workload, worker: Assignment) -> float:
    role, speeds = worker.role, worker.device.speeds
    owned = workload.model.run_by(role).trainable * (1 if role.sharding == "pipeline" else role.state_share)
    traffic = owned * 2 * (2 * FP32 + workload.state_bytes)
    if role.offload in ("none", "frozen") or worker.device.is_cpu:
        return traffic / speeds.memory
    copies = 1 + (1 if role.keeps_gradients else worker.passes) if role.offload == "optimizer" else 0
    return traffic / speeds.host + copies * FP32 * owned / speeds.upload


def _link_bytes(workload: Workload, workers: Sequence[Assignment]) -> int:
    model, role, others = workload.model, workers[0].role, len(workers) - 1
    gradients, passes = FP32 * model.whole.trainable, max(each.passes for each in workers)
    if role.sharding == "none" or not others:
        return all_reduce_bytes(workload, len(workers))
    if role.sharding == "optimizer":
        return others * gradients * (1 + (1 if role.keeps_gradients else passes))
    if role.sharding == "full":
        half = gathered_in_half(workload, workers[0].device, role)
        whole, outside = (
            w.frozen_bytes(half) + FP32 * w.trainable for w in (model.whole, model.outside_blocks)
        )
        return others * passes * (2 * whole - outside + gradients)
    activations = sum(
        pass_cost(workload, each.device, each.role).boundary.at(each.pass_size) for each in workers[:-1]
    )
    return 2 * passes * activations + 2 * FP32 * model.tied.trainable

"""How many bytes one worker holds in a given role."""

import heapq
from dataclasses import dataclass

from mpt.memory.planner.inputs import Compute, Device, Weights, Workload
from mpt.worker.memory_plan import Role

FP32 = 4
BUCKET_BYTES = 25 * 2**20  # of gradients on their way to their owner


@dataclass(frozen=True)
class State:
    """Bytes that a worker holds throughout a step, whatever the size of its passes."""

    device: int
    host: int = 0


def state_bytes(workload: Workload, device: Device, role: Role) -> State:
    """Weights, gradients, optimizer state and the buffers that move them."""
    if role.sharding == "none":
        return State(round(_replicated(workload, device, role)))
    kept, owned = (_optimizer_sharded if role.sharding == "optimizer" else _fully_sharded)(
        workload, device, role
    )
    if role.offload == "none" or device.is_cpu:
        return State(round(kept + owned))
    return State(round(kept), round(owned))


def pass_bytes(workload: Workload, device: Device, role: Role, samples: float) -> int:
    """The activations and passing gradients of one micro-batch."""
    compute: Compute = "fp32" if not device.half else "cast" if role.cast_model else "autocast"
    activations = workload.pass_bytes(compute, role.gradient_checkpointing).at(samples)
    if role.sharding != "full":
        return activations
    # Before the pass, the weights outside the blocks arrive in a buffer, and are copied out of it.
    return max(activations, workload.model.outside_blocks.frozen_bytes(workload.all_bf16))


def tensor_bytes(workload: Workload, device: Device, role: Role, samples: float) -> int:
    """Everything on the device but its overhead."""
    return state_bytes(workload, device, role).device + pass_bytes(workload, device, role, samples)


def _replicated(workload: Workload, device: Device, role: Role) -> float:
    weights = workload.model.whole
    shared = (FP32 + workload.state_bytes) / device.shared_by
    own = FP32 + (2 if role.cast_model and device.half else 0) + FP32 * workload.ema
    averaging = 2 * FP32 * workload.local_sgd
    return weights.frozen_bytes(device.half) + weights.trainable * (shared + own + averaging)


def _optimizer_sharded(workload: Workload, device: Device, role: Role) -> tuple[float, float]:
    """What every worker keeps, and what this one owns."""
    weights = workload.model.whole
    cast = role.cast_model and device.half
    kept = weights.frozen_bytes(device.half) + weights.trainable * (2 if cast else FP32)
    buckets = sum(max(BUCKET_BYTES, FP32 * size) for size in heapq.nlargest(2, workload.model.tensors))
    in_flight = min(buckets, FP32 * weights.trainable)
    # On the device, the masters are views of fp32 working weights, and the owned gradients of the whole.
    on_device = role.offload == "none" or device.is_cpu
    kept += FP32 * weights.trainable if role.keeps_gradients else in_flight
    masters = 0 if on_device and not cast else FP32
    gradients = 0 if on_device and role.keeps_gradients else FP32
    owned = masters + gradients + workload.state_bytes + FP32 * workload.ema
    return kept, weights.trainable * owned * role.state_share


def _fully_sharded(workload: Workload, device: Device, role: Role) -> tuple[float, float]:
    """What is gathered at one time, and this worker's shard."""
    model, half = workload.model, workload.all_bf16
    gathered = 2 * _with_gradients(model.block, half) + _with_gradients(model.outside_blocks, half)
    shard = _with_gradients(model.whole, half) + model.whole.trainable * (
        workload.state_bytes + FP32 * workload.ema
    )
    return gathered, shard * role.state_share


def _with_gradients(weights: Weights, half: bool) -> int:
    return weights.frozen_bytes(half) + 2 * FP32 * weights.trainable

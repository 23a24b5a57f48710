"""How many bytes one worker holds in a given role."""

import heapq
from dataclasses import dataclass

from mpt.memory.planner.inputs import Compute, PassCost, PlannedDevice, Weights, Workload
from mpt.worker.memory_plan import Role, slot_count

FP32 = 4
BUCKET_BYTES = 25 * 2**20  # of gradients on their way to their owner
REPLAYABLE_PASSES = 2  # whose boundary tensors a stage keeps, to diagnose an overflow
# For each element of the weight in hand. On a CPU, bitsandbytes quantizes through several fp32 copies.
QUANTIZING_BYTES, CPU_QUANTIZING_BYTES = 5, 17
CPU_QUANTIZED_BYTES = 48 * 2**20  # what a CPU worker with quantized layers takes beyond its tensors


@dataclass(frozen=True)
class State:
    """Bytes that a worker holds throughout a step, whatever the size of its passes."""

    device: int
    host: int = 0


def state_bytes(workload: Workload, device: PlannedDevice, role: Role) -> State:
    """Return the bytes of the weights, gradients, optimizer state and the buffers that move them."""
    if role.sharding in ("none", "pipeline"):
        streamed = workload.model.streamed_bytes(role.streamed_blocks, device.half)
        slots = workload.model.slot_bytes(min(role.streamed_blocks, slot_count(device.is_cpu)), device.half)
        held = round(_unsharded(workload, device, role)) - streamed + slots
        return State(held, 0 if device.is_cpu else streamed)
    kept, owned = (_optimizer_sharded if role.sharding == "optimizer" else _fully_sharded)(
        workload, device, role
    )
    if role.offload == "none" or device.is_cpu:
        return State(round(kept + owned))
    return State(round(kept), round(owned))


def pass_cost(workload: Workload, device: PlannedDevice, role: Role) -> PassCost:
    compute: Compute = "fp32" if not device.half else "cast" if role.cast_model else "autocast"
    return workload.pass_cost(compute, role.gradient_checkpointing)


def pass_bytes(workload: Workload, device: PlannedDevice, role: Role, samples: float) -> int:
    """Return what comes and goes on top of the state: a pass's activations, or what set-up needs."""
    model, cost = workload.model, pass_cost(workload, device, role)
    if role.sharding == "pipeline":
        # Under 1F1B, a stage runs one forward pass for itself and each later stage before any backward pass.
        under_way = min(role.later_stages + 1, workload.passes(workload.batch_size, samples))
        ends = (role.first_block > 0) + (role.later_stages > 0)
        activations = cost.stage_bytes(role, samples, under_way)
        activations += ends * (under_way + REPLAYABLE_PASSES) * cost.boundary.at(samples)
    else:
        activations = cost.peak.at(samples)
    if role.sharding == "full":
        # Before the pass, the weights outside the blocks arrive in a buffer, and are copied out of it.
        return max(activations, model.outside_blocks.frozen_bytes(gathered_in_half(workload, device, role)))
    if not model.quantized:
        return activations
    quantizing = (CPU_QUANTIZING_BYTES if device.is_cpu else QUANTIZING_BYTES) * model.largest_quantizable
    activations += CPU_QUANTIZED_BYTES * device.is_cpu
    return max(quantizing, activations + FP32 * model.largest_quantizable)  # a weight is widened to compute


def tensor_bytes(workload: Workload, device: PlannedDevice, role: Role, samples: float) -> int:
    """Return everything on the device but its overhead."""
    return state_bytes(workload, device, role).device + pass_bytes(workload, device, role, samples)


def gathered_in_half(workload: Workload, device: PlannedDevice, role: Role) -> bool:
    """Return whether full sharding is sure to hold frozen weights in half: all workers have one type."""
    return workload.all_bf16 or (device.half and role.state_share == 1)


def _unsharded(workload: Workload, device: PlannedDevice, role: Role) -> float:
    weights = workload.model.run_by(role)
    shared = (FP32 + workload.state_bytes) / (device.shared_by if role.sharding == "none" else 1)
    own = FP32 + (2 if role.cast_model and device.half else 0) + FP32 * workload.ema
    averaging = 2 * FP32 * workload.local_sgd
    return weights.frozen_bytes(device.half) + weights.trainable * (shared + own + averaging)


def _optimizer_sharded(workload: Workload, device: PlannedDevice, role: Role) -> tuple[float, float]:
    """Return what every worker keeps, and what this one owns."""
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


def _fully_sharded(workload: Workload, device: PlannedDevice, role: Role) -> tuple[float, float]:
    """Return what is gathered at one time, and this worker's shard."""
    model, half = workload.model, gathered_in_half(workload, device, role)
    gathered = 2 * _with_gradients(model.largest_block, half) + _with_gradients(model.outside_blocks, half)
    shard = _with_gradients(model.whole, half) + model.whole.trainable * (
        workload.state_bytes + FP32 * workload.ema
    )
    return gathered, shard * role.state_share


def _with_gradients(weights: Weights, half: bool) -> int:
    return weights.frozen_bytes(half) + 2 * FP32 * weights.trainable

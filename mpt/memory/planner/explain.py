"""A plan, or the lack of one, in a few sentences."""

from collections.abc import Iterator, Sequence

from mpt.memory.planner.estimate import pass_bytes, state_bytes
from mpt.memory.planner.inputs import Device, Workload
from mpt.runs.units import memory, percent, plural
from mpt.worker.memory_plan import MemoryPlan, Role


def describe_plan(plan: MemoryPlan, workload: Workload, devices: Sequence[Device]) -> list[str]:
    """What the plan does to fit, and what that costs. Empty if it does nothing."""
    lines = list(_arrangement(plan, devices))
    for device, worker in zip(devices, plan.workers, strict=True):
        if not worker.used:
            lines.append(f"{device.name} is left out: {worker.reason}.")
            continue
        measures = []
        if worker.micro_batch_size and not device.micro_batch_size:
            tokens = worker.micro_batch_tokens
            most = plural(tokens, "token") if tokens else plural(worker.micro_batch_size, "sample")
            measures.append(f"takes at most {most} a pass")
        if worker.gradient_checkpointing and len(workload.gradient_checkpointing) > 1:
            measures.append("recomputes activations, which costs about a third more compute")
        if worker.cast_model and len(workload.cast_model) > 1:
            measures.append("keeps its working weights in half precision")
        if measures:
            lines.append(f"{device.name} {', and '.join(measures)}.")
    return lines


def describe_misfit(workload: Workload, devices: Sequence[Device]) -> str:
    largest = max(devices, key=lambda device: device.memory_bytes)
    least, role = (
        workload.min_micro_batch_size,
        Role(gradient_checkpointing=workload.gradient_checkpointing[-1]),
    )
    have = ", ".join(f"{device.name} has {memory(_rounded_down(device.memory_bytes))}" for device in devices)
    message = (
        f"The job does not fit in memory: {have}. Weights, gradients and optimizer state take "
        f"{memory(state_bytes(workload, largest, role).device)} unsharded, and the smallest micro-batch "
        f"needs {memory(pass_bytes(workload, largest, role, largest.micro_batch_size or least))} more."
    )
    if short := next((device for device in devices if not device.can_build), None):
        message += (
            f" {short.name} needs {memory(short.overhead_bytes + short.built_bytes)} to load the data and "
            "build the whole model, which a CPU worker does before it keeps its part."
        )
    return message


def _rounded_down(size: int) -> float:
    """To a tenth of a GiB. Rounded up, a worker's memory could read the same as the size it lacks."""
    tenth = 2**30 / 10
    return (size + 1) // tenth * tenth if size >= 2**30 else size


def _arrangement(plan: MemoryPlan, devices: Sequence[Device]) -> Iterator[str]:
    used = [(device, worker) for device, worker in zip(devices, plan.workers, strict=True) if worker.used]
    if plan.sharding == "optimizer" and len(used) > 1:
        owners = ", ".join(f"{percent(worker.state_share)} on {device.name}" for device, worker in used)
        yield f"sharding: optimizer. Master weights and optimizer state are divided by memory: {owners}."
        if not plan.keeps_gradients and any(worker.micro_batch_size for _, worker in used):
            yield "There is no room for whole gradients, so they are sent to their owners at every pass."
    if plan.sharding == "full" and len(used) > 1:
        yield (
            "sharding: full. Each worker holds an equal part of the model and gathers the rest block by "
            "block, so the weights cross the link twice in every pass."
        )
    if plan.offload == "optimizer":
        yield (
            f"offload: optimizer. Master weights and optimizer state ({memory(plan.host_bytes)}) are in host "
            "memory, so the update runs on the CPU, with a copy each way at every step."
        )
    if plan.offload == "weights":
        yield (
            f"offload: weights. The model and its optimizer ({memory(plan.host_bytes)}) are in host memory, "
            "and each block is copied to the device as it is needed. Expect steps several times as long."
        )

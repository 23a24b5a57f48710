"""A plan, or the lack of one, in a few sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mpt.config import Config
from mpt.config.sharding import allowed_modes, mode_name
from mpt.memory.planner.choice import any_fits
from mpt.memory.planner.estimate import pass_bytes, state_bytes
from mpt.memory.planner.inputs import PlannedDevice, Workload
from mpt.runs.units import duration, memory, percent, plural
from mpt.worker.memory_plan import MemoryPlan, Role


def describe_plan(plan: MemoryPlan, workload: Workload, devices: Sequence[PlannedDevice]) -> list[str]:
    """Return what the plan does to fit, and what that costs. It is empty if it does nothing."""
    lines = list(_arrangement(plan, devices))
    for device, worker in zip(devices, plan.workers, strict=True):
        if not worker.used:
            lines.append(f"{device.name} is left out: {worker.reason}.")
            continue
        measures = []
        if worker.streamed_blocks:
            source = "the model's files" if device.is_cpu else "host memory"
            measures.append(f"streams {worker.streamed_blocks} of {worker.blocks} blocks from {source}")
        if worker.micro_batch_size and not device.micro_batch_size and plan.sharding != "pipeline":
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


def describe_time(plans: Sequence[MemoryPlan], devices: Sequence[PlannedDevice]) -> str:
    """Say what a step costs under the first plan, and under the runner-up if there is one."""
    plan, *others = plans
    traffic = f", and move {memory(plan.step_bytes)} between the workers" if plan.step_bytes else ""
    text = f"A step should take about {duration(plan.step_seconds)}{traffic}."
    for other in others:
        names = [device.name for device, worker in zip(devices, other.workers, strict=True) if worker.used]
        team = f" on {' and '.join(names)} alone" if len(names) < len(devices) else ""
        name = mode_name((other.sharding, other.offload))
        text += f" The runner-up, {name}{team}, would take {duration(other.step_seconds)}."
    return text


def describe_obstacles(config: Config, workload: Workload, devices: Sequence[PlannedDevice]) -> Iterator[str]:
    """Say why the planner did without a mode that would have fitted."""
    unsaid = [mode for mode in allowed_modes(config) if mode not in workload.modes]
    for obstacle in workload.obstacles:
        barred = [mode for mode in unsaid if mode in obstacle.modes]
        unsaid = [mode for mode in unsaid if mode not in barred]
        if names := [mode_name(m) for m in barred if any_fits(replace(workload, modes=(m,)), devices)]:
            roomy = " or ".join(names)
            yield f"There is room for {roomy}, but mpt does not choose that, since {obstacle.reason}."


def describe_misfit(workload: Workload, devices: Sequence[PlannedDevice]) -> str:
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
    """Round down to a tenth of a GiB. Rounded up, a worker's memory could read as the size it lacks."""
    tenth = 2**30 / 10
    return (size + 1) // tenth * tenth if size >= 2**30 else size


def _arrangement(plan: MemoryPlan, devices: Sequence[PlannedDevice]) -> Iterator[str]:
    used = [(device, worker) for device, worker in zip(devices, plan.workers, strict=True) if worker.used]
    if plan.sharding == "optimizer" and len(used) > 1:
        owners = ", ".join(f"{percent(worker.state_share)} on {device.name}" for device, worker in used)
        yield f"sharding: optimizer. Master weights and optimizer state are divided by memory: {owners}."
        if not plan.keeps_gradients and any(worker.micro_batch_size for _, worker in used):
            yield "There is no room for whole gradients, so they are sent to their owners at every pass."
    if plan.sharding == "pipeline":
        in_order = sorted(used, key=lambda pair: pair[1].stage)
        stages = ", ".join(f"{worker.blocks} on {device.name}" for device, worker in in_order)
        first = used[0][1]
        size = plural(
            first.micro_batch_tokens or first.micro_batch_size or 0,
            "token" if first.micro_batch_tokens else "sample",
        )
        yield f"sharding: pipeline. The model's blocks are divided in order: {stages}. A pass takes {size}."
    if plan.offload == "frozen" and any(worker.streamed_blocks for _, worker in used):
        held = f" They take {memory(plan.host_bytes)} of host memory." if plan.host_bytes else ""
        yield f"offload: frozen. Frozen blocks that a worker has no room for are fetched as they run.{held}"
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
            "and each block is copied to the device as it is needed."
        )

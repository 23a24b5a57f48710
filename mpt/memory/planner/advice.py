"""Changes to a config that would make it fit, or fit faster. Each is planned before it is offered."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mpt.config import Config
from mpt.config.sharding import MODES, Offload, Sharding, allowed_modes, why_not
from mpt.memory.planner.choice import SPEEDS, choose_plan
from mpt.memory.planner.inputs import QUANTIZED_BYTES, Device, Weights, Workload
from mpt.memory.planner.workload import EIGHT_BIT_STATE_BYTES
from mpt.runs.units import memory
from mpt.worker.memory_plan import MemoryPlan

ADAPTER_SHARE = 0.005  # of a model's parameters, about what LoRA of rank 8 on every linear layer trains
_STEP = 2**30 // 10
_MOST = 2**44


@dataclass(frozen=True)
class _Change:
    text: str
    workload: Workload
    devices: Sequence[Device]


def ways_to_fit(config: Config, workload: Workload, devices: Sequence[Device]) -> list[str]:
    """What would fit where nothing does: first what keeps the result, then what changes it."""
    found = [
        change.text
        for change in _keeping_the_result(config, workload, devices)
        if choose_plan(change.workload, change.devices)
    ]
    for change in _changing_it(config, workload, devices):
        if plan := choose_plan(change.workload, change.devices):
            found.append(change.text if plan.offload == "none" else f"{change.text}, and still needs offload")
    return found + list(_more_memory(workload, devices))


def ways_to_go_faster(
    config: Config, workload: Workload, devices: Sequence[Device], plan: MemoryPlan
) -> list[str]:
    """Where the plan offloads or shards fully: what would spare that, at the price of another result."""
    speed = SPEEDS[plan.sharding, plan.offload]
    if speed >= SPEEDS["optimizer", "none"]:
        return []
    plans = (
        (each, choose_plan(each.workload, each.devices)) for each in _changing_it(config, workload, devices)
    )
    return [each.text for each, other in plans if other and SPEEDS[other.sharding, other.offload] > speed]


def _keeping_the_result(config: Config, workload: Workload, devices: Sequence[Device]) -> Iterator[_Change]:
    section = config.distributed
    if settings := [key for key in ("sharding", "offload") if getattr(section, key) != "auto"]:
        modes = tuple(mode for mode in MODES if why_not(config, mode) is None)
        text = " ".join(f"distributed.{key}=auto" for key in settings)
        yield _Change(text, replace(workload, modes=modes), devices)
    if True not in workload.gradient_checkpointing and workload.model.has_blocks:
        text = "precision.gradient_checkpointing=true"
        yield _Change(text, replace(workload, gradient_checkpointing=(True,)), devices)
    if any(device.micro_batch_size for device in devices):
        free = [replace(device, micro_batch_size=None) for device in devices]
        yield _Change("micro_batch_size left at auto, in train and for each worker", workload, free)
    if workload.lengths and workload.lengths.per_pass:
        unset = replace(workload, lengths=replace(workload.lengths, per_pass=None))
        yield _Change("train.micro_batch_tokens=auto", unset, devices)
    if section.policy == "el-che":
        changed = section.model_copy(update={"policy": "balanced"})
        balanced = config.model_copy(update={"distributed": changed})
        shardable = replace(workload, modes=allowed_modes(balanced), local_sgd=False)
        yield _Change("distributed.policy=balanced", shardable, devices)
    optional = [replace(device, optional=True) for device in devices]
    if plan := choose_plan(workload, optional):
        idle = [device for device, worker in zip(devices, plan.workers, strict=True) if not worker.used]
        text = f"distributed.workers without {' and '.join(device.name for device in idle)}"
        if any(device.keeps_run for device in idle):
            text = "--node-rank 0 on a host with a larger card, since node 0 keeps the run and must train"
        yield _Change(text, workload, optional)


def _changing_it(config: Config, workload: Workload, devices: Sequence[Device]) -> Iterator[_Change]:
    if not all(device.half for device in devices):
        halves = [replace(device, half=True) for device in devices]
        yield _Change("precision.mode=bf16 (or fp16), on every worker", workload, halves)
    if config.optimizer.name in ("adamw", "adam"):
        eight_bit = replace(workload, state_bytes=EIGHT_BIT_STATE_BYTES, modes=_short_of_full(workload))
        yield _Change("optimizer.name=adamw-8bit, which rounds the optimizer's state", eight_bit, devices)
    if config.model.hf is None or config.model.quantize == "nf4":
        return
    lora = ""
    if config.model.lora is None:
        workload, lora = _with_lora(workload), "model.lora.rank=8 "
        yield _Change(f"{lora.strip()}, which trains adapters alone", workload, devices)
    if workload.model.quantizable:
        yield _Change(
            f"{lora}model.quantize=nf4, which rounds the frozen weights", _in_nf4(workload), devices
        )


def _with_lora(workload: Workload) -> Workload:
    """Roughly. A pass on half weights that all train stands in for one on frozen half weights."""

    def adapted(weights: Weights) -> Weights:
        count = weights.trainable + weights.frozen
        return replace(weights, trainable=round(ADAPTER_SHARE * count), frozen=count)

    model = workload.model
    parts = {name: adapted(getattr(model, name)) for name in ("whole", "block", "outside_blocks")}
    return replace(
        workload,
        model=replace(model, tensors=tuple(round(ADAPTER_SHARE * size) for size in model.tensors), **parts),  # type: ignore[arg-type]
        pass_bytes=lambda compute, checkpointing: workload.pass_bytes(
            "fp32" if compute == "fp32" else "cast", checkpointing
        ),
    )


def _in_nf4(workload: Workload) -> Workload:
    model, whole = workload.model, workload.model.whole
    fixed = whole.fixed_bytes + round(model.quantizable * QUANTIZED_BYTES["nf4"])
    whole = replace(whole, frozen=whole.frozen - model.quantizable, fixed_bytes=fixed)
    return replace(workload, model=replace(model, whole=whole), modes=_short_of_full(workload))


def _short_of_full(workload: Workload) -> tuple[tuple[Sharding, Offload], ...]:
    return tuple(mode for mode in workload.modes if mode[0] != "full")


def _more_memory(workload: Workload, devices: Sequence[Device]) -> Iterator[str]:
    sizes = range(_STEP, _MOST, _STEP)
    uses = {"memory_bytes": "for each worker", "host_memory_bytes": "of free host memory, for offload"}
    for field, text in uses.items():

        def fits(size: int, field: str = field) -> bool:
            larger = [replace(each, **{field: max(size, getattr(each, field))}) for each in devices]  # type: ignore[arg-type]
            return choose_plan(workload, larger) is not None

        if fits(sizes[-1]):
            yield f"at least {memory(sizes[bisect.bisect_left(sizes, True, key=fits)])} {text}"

"""Changes to a config that would make it fit, or fit faster. Each is planned before it is offered."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from mpt.config import Config
from mpt.config.sharding import MODES, Mode, allowed_modes, why_not
from mpt.memory.planner.choice import any_fits, choose_plan
from mpt.memory.planner.inputs import QUANTIZED_BYTES, ModelSize, PlannedDevice, Weights, Workload
from mpt.memory.planner.workload import EIGHT_BIT_STATE_BYTES
from mpt.runs.units import memory
from mpt.worker.memory_plan import MemoryPlan

ADAPTER_SHARE = 0.005  # of a model's parameters, about what LoRA of rank 8 on every linear layer trains
WORTH_SAYING = 0.75  # of the planned step's time
_STEP = 2**30 // 10
_MOST = 2**44

Devices = Sequence[PlannedDevice]


@dataclass(frozen=True)
class _Change:
    text: str
    workload: Workload
    devices: Devices


def ways_to_fit(config: Config, workload: Workload, devices: Devices) -> list[str]:
    """Return what would fit where nothing does: first what keeps the result, then what changes it."""
    found = [
        change.text
        for change in _keeping_the_result(config, workload, devices)
        if any_fits(change.workload, change.devices)
    ]
    for change in _changing_it(config, workload, devices):
        resident = tuple(mode for mode in change.workload.modes if mode[1] == "none")
        if any_fits(replace(change.workload, modes=resident), change.devices):
            found.append(change.text)
        elif any_fits(change.workload, change.devices):
            found.append(f"{change.text}, and still needs offload")
    return found + list(_more_memory(workload, devices))


def ways_to_go_faster(config: Config, workload: Workload, devices: Devices, plan: MemoryPlan) -> list[str]:
    """Return what would be clearly faster than a plan that offloads or shards fully, with another result."""
    if plan.offload == "none" and plan.sharding != "full":
        return []
    plans = (
        (each, choose_plan(each.workload, each.devices)) for each in _changing_it(config, workload, devices)
    )
    limit = WORTH_SAYING * plan.step_seconds
    return [each.text for each, other in plans if other and other.step_seconds < limit]


def _keeping_the_result(config: Config, workload: Workload, devices: Devices) -> Iterator[_Change]:
    section = config.distributed
    if any(device.blocks for device in devices):
        uncut = [replace(device, blocks=None) for device in devices]
        yield _Change("distributed.workers without blocks", workload, uncut)
    elif settings := [key for key in ("sharding", "offload") if getattr(section, key) != "auto"]:
        modes = workload.without_obstacles(mode for mode in MODES if why_not(config, mode) is None)
        text = " ".join(f"distributed.{key}=auto" for key in settings)
        yield _Change(text, replace(workload, modes=modes), devices)
    if True not in workload.gradient_checkpointing and workload.model.blocks:
        recomputing = _modes_with(config, workload, "precision", gradient_checkpointing=True)
        text = "precision.gradient_checkpointing=true"
        yield _Change(text, replace(recomputing, gradient_checkpointing=(True,)), devices)
    if any(device.micro_batch_size for device in devices):
        free = [replace(device, micro_batch_size=None) for device in devices]
        yield _Change("micro_batch_size left at auto, in train and for each worker", workload, free)
    if workload.lengths and workload.lengths.per_pass:
        unset = replace(workload, lengths=replace(workload.lengths, per_pass=None))
        yield _Change("train.micro_batch_tokens=auto", unset, devices)
    if config.train.compile:
        yield _Change("train.compile=false", _modes_with(config, workload, "train", compile=False), devices)
    if section.policy == "el-che":
        shardable = _modes_with(config, workload, "distributed", policy="balanced")
        yield _Change("distributed.policy=balanced", replace(shardable, local_sgd=False), devices)
    optional = [replace(device, optional=True) for device in devices]
    if optional != list(devices) and (plan := choose_plan(workload, optional)):
        idle = [device for device, worker in zip(devices, plan.workers, strict=True) if not worker.used]
        text = f"distributed.workers without {' and '.join(device.name for device in idle)}"
        if any(device.keeps_run for device in idle):
            text = "--node-rank 0 on a host with a larger card, since node 0 keeps the run and must train"
        yield _Change(text, workload, optional)


def _modes_with(config: Config, workload: Workload, section: str, **keys: object) -> Workload:
    """Return the workload with the further modes that these keys would allow."""
    changed = config.model_copy(update={section: getattr(config, section).model_copy(update=keys)})
    opened = workload.without_obstacles(allowed_modes(changed))
    return replace(workload, modes=tuple(mode for mode in MODES if mode in (*workload.modes, *opened)))


def _changing_it(config: Config, workload: Workload, devices: Devices) -> Iterator[_Change]:
    if not (workload.all_bf16 and all(device.half for device in devices)):
        halves = [replace(device, half=True) for device in devices]
        yield _Change(
            "precision.mode=bf16 (or fp16), on every worker", replace(workload, all_bf16=True), halves
        )
    if config.optimizer.name in ("adamw", "adam"):
        eight_bit = replace(workload, state_bytes=EIGHT_BIT_STATE_BYTES, modes=_short_of_full(workload))
        yield _Change("optimizer.name=adamw-8bit, which rounds the optimizer's state", eight_bit, devices)
    if config.model.hf is None or config.model.quantize == "nf4":
        return
    lora = ""
    if config.model.lora is None:
        workload, lora = _with_lora(_modes_with(config, workload, "model", lora=True)), "model.lora.rank=8 "
        yield _Change(f"{lora.strip()}, which trains adapters alone", workload, devices)
    if workload.model.whole.quantizable:
        text = f"{lora}model.quantize=nf4, which rounds the frozen weights"
        yield _Change(text, _in_nf4(workload), devices)


def _with_lora(workload: Workload) -> Workload:
    """Estimate the job under LoRA. A pass on half weights that train stands in for one on frozen ones."""

    def adapted(weights: Weights) -> Weights:
        count = weights.trainable + weights.frozen
        return replace(weights, trainable=round(ADAPTER_SHARE * count), frozen=count)

    tensors = tuple(round(ADAPTER_SHARE * size) for size in workload.model.tensors)
    return replace(
        workload,
        model=replace(_in_every_part(workload.model, adapted), tensors=tensors),
        pass_cost=lambda compute, checkpointing: workload.pass_cost(
            "fp32" if compute == "fp32" else "cast", checkpointing
        ),
    )


def _in_nf4(workload: Workload) -> Workload:
    def quantized(weights: Weights) -> Weights:
        fixed = weights.fixed_bytes + round(weights.quantizable * QUANTIZED_BYTES["nf4"])
        return replace(weights, frozen=weights.frozen - weights.quantizable, fixed_bytes=fixed)

    model = replace(_in_every_part(workload.model, quantized), quantized=True)
    return replace(workload, model=model, modes=_short_of_full(workload))


def _in_every_part(model: ModelSize, change: Callable[[Weights], Weights]) -> ModelSize:
    return replace(
        model,
        whole=change(model.whole),
        blocks=tuple(map(change, model.blocks)),
        outside_blocks=change(model.outside_blocks),
        before=change(model.before),
        after=change(model.after),
    )


def _short_of_full(workload: Workload) -> tuple[Mode, ...]:
    return tuple(mode for mode in workload.modes if mode[0] != "full")


def _more_memory(workload: Workload, devices: Devices) -> Iterator[str]:
    sizes = range(_STEP, _MOST, _STEP)
    uses = {"memory_bytes": "for each worker", "host_memory_bytes": "of free host memory, for offload"}
    for field, text in uses.items():

        def fits(size: int, field: str = field) -> bool:
            larger = [replace(each, **{field: max(size, getattr(each, field))}) for each in devices]  # type: ignore[arg-type]
            return any_fits(workload, larger)

        if fits(sizes[-1]):
            yield f"at least {memory(sizes[bisect.bisect_left(sizes, True, key=fits)])} {text}"

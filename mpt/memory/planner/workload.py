"""From a config to what the planner may choose among."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from mpt.config import Config, OptimizerConfig
from mpt.config.sharding import allowed_modes, is_named, mode_name
from mpt.errors import InputError
from mpt.memory.planner.estimate import FP32
from mpt.memory.planner.inputs import (
    Compute,
    ModelSize,
    Obstacle,
    Part,
    PassBytes,
    PassCost,
    PlannedDevice,
    TokenLengths,
    Workload,
)

EIGHT_BIT_STATE_BYTES = 2 * (1 + FP32 / 256)  # two moments, with a scale for each block of 256
_PIPELINE = ("pipeline", "none")


def workload_of(
    config: Config,
    model: ModelSize,
    devices: Sequence[PlannedDevice],
    *,
    batch_size: int,
    min_pass: int,
    lengths: TokenLengths | None,
    obstacles: Sequence[Obstacle] = (),
    traced: Callable[[Compute, bool], PassCost | None] = lambda *_: None,
) -> Workload:
    """Describe a job to the planner. `min_pass` is the fewest samples that the model takes in one pass."""
    precision, section = config.precision, config.distributed
    checkpointing = _open_choices(precision.gradient_checkpointing)
    listed = section.workers if isinstance(section.workers, list) else []
    precisions = {worker.precision or precision.mode for worker in listed} or {precision.mode}
    rough = functools.cache(functools.partial(_rough_cost, model, lengths.longest if lengths else 1))
    workload = Workload(
        model=model,
        pass_cost=lambda compute, recomputes: traced(compute, recomputes) or rough(recomputes),
        batch_size=batch_size,
        min_micro_batch_size=min_pass,
        lengths=lengths,
        state_bytes=optimizer_state_bytes(config.optimizer),
        ema=config.ema is not None,
        local_sgd=section.policy == "el-che" and section.el_che.average == "weights",
        syncs_rarely=section.policy == "el-che",
        equal_shares=section.policy == "ddp",
        shared_memory=section.shared_memory,
        all_bf16=precisions == {"bf16"},
        obstacles=tuple(obstacles),
        gradient_checkpointing=checkpointing if model.blocks else checkpointing[:1],
        cast_model=_open_choices(precision.cast_model),
    )
    return _with_modes(workload, config, devices)


def optimizer_state_bytes(optimizer: OptimizerConfig) -> float:
    """Return the bytes for each trainable parameter. An optimizer that is not known here counts as AdamW."""
    settings = [optimizer.options(), *(group.options() for group in optimizer.groups)]
    if optimizer.name == "adamw-8bit":
        return EIGHT_BIT_STATE_BYTES
    if optimizer.name == "sgd":
        return FP32 * any(each.get("momentum") for each in settings)
    return FP32 * (2 + any(each.get("amsgrad") for each in settings))


def _with_modes(workload: Workload, config: Config, devices: Sequence[PlannedDevice]) -> Workload:
    """Allow the modes that the user has named, and of the others those that no obstacle rules out."""
    modes = allowed_modes(config)
    named = [mode for mode in modes if is_named(config, mode)]
    if any(device.blocks for device in devices):  # perhaps by another host's config
        if _PIPELINE not in modes:
            raise InputError("distributed.workers: blocks needs sharding: pipeline, on every host.")
        modes, named = (_PIPELINE,), [_PIPELINE]
    for obstacle in workload.obstacles:
        if refused := [mode for mode in named if mode in obstacle.refused]:
            raise InputError(
                f"distributed.{mode_name(refused[0])} cannot train this job, since {obstacle.reason}. "
                "Leave distributed.sharding and distributed.offload at auto, and give no worker `blocks`."
            )
    if modes == (_PIPELINE,):
        _check_stages(len(workload.model.blocks), devices)
    unhindered = workload.without_obstacles(modes)
    return replace(workload, modes=tuple(mode for mode in modes if mode in named or mode in unhindered))


def _check_stages(blocks: int, devices: Sequence[PlannedDevice]) -> None:
    given = [device.blocks for device in devices if not device.optional]
    least = sum(count or 1 for count in given)
    if least > blocks or (given and all(given) and len(given) == len(devices) and least < blocks):
        raise InputError(
            f"distributed.workers: the model has {blocks} blocks, and the pipeline's stages come to {least}. "
            "Each worker runs at least one block. Change `blocks`, or leave it out for the planner to choose."
        )


def _rough_cost(model: ModelSize, tokens: int, recomputes: bool) -> PassCost:
    """Estimate a pass that was not traced: no activations, and one use of each block's weights a token."""
    frozen = 4 + 2 * recomputes
    flops = (
        tokens * ((frozen + 2) * w.trainable + frozen * (w.frozen + w.fixed_bytes)) for w in model.blocks
    )
    return PassCost(PassBytes(), (Part(), *map(Part, flops), Part()))


def _open_choices(setting: object) -> tuple[bool, ...]:
    return (False, True) if setting is None else (bool(setting),)

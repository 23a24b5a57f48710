"""From a config to what the planner may choose among."""

from collections.abc import Callable

from mpt.config import Config, OptimizerConfig
from mpt.config.sharding import allowed_modes
from mpt.memory.planner.estimate import FP32
from mpt.memory.planner.inputs import Compute, ModelSize, PassBytes, Workload

EIGHT_BIT_STATE_BYTES = 2 * (1 + FP32 / 256)  # two moments, with a scale for each block of 256


def workload_of(
    config: Config, model: ModelSize, pass_bytes: Callable[[Compute, bool], PassBytes], min_pass: int
) -> Workload:
    """`min_pass` is the fewest samples that the model takes in one pass."""
    precision, section = config.precision, config.distributed
    checkpointing = _open_choices(precision.gradient_checkpointing)
    listed = section.workers if isinstance(section.workers, list) else []
    precisions = {worker.precision or precision.mode for worker in listed} or {precision.mode}
    return Workload(
        model=model,
        pass_bytes=pass_bytes,
        batch_size=config.train.batch_size,
        min_micro_batch_size=min_pass,
        state_bytes=optimizer_state_bytes(config.optimizer),
        ema=config.ema is not None,
        local_sgd=section.policy == "el-che" and section.el_che.average == "weights",
        all_bf16=precisions == {"bf16"},
        modes=allowed_modes(config),
        gradient_checkpointing=checkpointing if model.has_blocks else checkpointing[:1],
        cast_model=_open_choices(precision.cast_model),
    )


def optimizer_state_bytes(optimizer: OptimizerConfig) -> float:
    """For each trainable parameter. An optimizer that is not known here counts as AdamW."""
    settings = [optimizer.options(), *(group.options() for group in optimizer.groups)]
    if optimizer.name == "adamw-8bit":
        return EIGHT_BIT_STATE_BYTES
    if optimizer.name == "sgd":
        return FP32 * any(each.get("momentum") for each in settings)
    return FP32 * (2 + any(each.get("amsgrad") for each in settings))


def _open_choices(setting: object) -> tuple[bool, ...]:
    return (False, True) if setting is None else (bool(setting),)

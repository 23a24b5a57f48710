"""The precisions in which a worker has room for the model at all."""

from torch import nn

from mpt.config import Config
from mpt.devices.local import DTYPES, DeviceInfo
from mpt.errors import InputError
from mpt.optim.flat import state_kinds
from mpt.precision.placement import frozen_bytes
from mpt.worker.job import WorkerSpec

GIB = 2**30


def fitting_precisions(
    config: Config, model: nn.Module, rank: int, spec: WorkerSpec, hardware: DeviceInfo
) -> list[str]:
    """A lower bound, so it rules out only what cannot work: weights, gradients and optimizer state."""
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    name = config.optimizer.name
    states = len(state_kinds(name, [config.optimizer.options()])) if name else 0
    state_bytes = 4 * trainable * (2 + states + (config.ema is not None))
    needed = {each: state_bytes + frozen_bytes(model, each, config.precision.fp32_modules) for each in DTYPES}
    fitting = [each for each in DTYPES if needed[each] <= hardware.memory_bytes]
    least = needed.get(spec.precision, needed["bf16"])
    if least > hardware.memory_bytes:
        remedy = "Take a half precision.mode" if fitting else "Train fewer weights (model.lora, model.freeze)"
        raise InputError(
            f"the model cannot fit rank {rank} ({spec.device}, {hardware.memory_bytes / GIB:.1f} GiB): its "
            f"weights, gradients and optimizer state need {least / GIB:.1f} GiB before any batch. {remedy}, "
            "or leave this worker out"
        )
    return fitting

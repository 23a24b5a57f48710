"""Whether a worker has room for the model at all, before any activation."""

from mpt.errors import InputError
from mpt.launch.job import Job
from mpt.training.materials import Materials
from mpt.training.optimizer import state_kinds

GIB = 2**30


def check_fit(job: Job, materials: Materials, rank: int) -> None:
    """A lower bound, so it refuses only what cannot work: weights, gradients and optimizer state."""
    config = job.config
    parameters = list(materials.built.module.parameters())
    frozen = sum(p.nbytes for p in parameters if not p.requires_grad)
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    name = config.optimizer.name
    states = len(state_kinds(name, [config.optimizer.options()])) if name else 0
    needed = frozen + 4 * trainable * (2 + states + (config.ema is not None))
    if needed > materials.hardware.memory_bytes:
        raise InputError(
            f"the model cannot fit rank {rank} ({materials.seat.device}, "
            f"{materials.hardware.memory_bytes / GIB:.1f} GiB): its weights, gradients and optimizer "
            f"state need {needed / GIB:.1f} GiB before any batch. Train fewer weights (model.lora, "
            "model.freeze), name a half precision.mode so that frozen weights take half the room, or leave "
            "this worker out"
        )

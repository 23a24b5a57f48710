"""Whether a worker has room for the model at all."""

from mpt.errors import InputError
from mpt.optim.flat import state_kinds
from mpt.training.setup.build import Setup

GIB = 2**30


def check_fit(setup: Setup) -> None:
    """A lower bound, so it refuses only what cannot work: weights, gradients and optimizer state."""
    config = setup.config
    parameters = list(setup.model.parameters())
    frozen = sum(p.nbytes for p in parameters if not p.requires_grad)
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    name = config.optimizer.name
    states = len(state_kinds(name, [config.optimizer.options()])) if name else 0
    needed = frozen + 4 * trainable * (2 + states + (config.ema is not None))
    if needed > setup.hardware.memory_bytes:
        raise InputError(
            f"the model cannot fit rank {setup.rank} ({setup.spec.device}, "
            f"{setup.hardware.memory_bytes / GIB:.1f} GiB): its weights, gradients and optimizer "
            f"state need {needed / GIB:.1f} GiB before any batch. Train fewer weights (model.lora, "
            "model.freeze), name a half precision.mode so that frozen weights take half the room, or leave "
            "this worker out"
        )

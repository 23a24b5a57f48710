"""Whether a worker has room for the model at all, and what to do when a pass does not fit."""

from mpt.devices.errors import OutOfMemory
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.training.materials import Materials
from mpt.training.optimizer import state_kinds
from mpt.worker.job import Job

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


def halved(failed: int, least: int, rank: int, error: BaseException) -> tuple[int, Note]:
    """The micro-batch size to try after a pass of `failed` samples ran out of memory."""
    smaller = max(failed // 2, least)
    if smaller >= failed:
        raise OutOfMemory(
            f"even on the smallest pass that this model allows ({least}): "
            f"{str(error).partition(chr(10))[0]}\nTry precision.gradient_checkpointing=true, a half "
            "precision.mode, precision.cast_model=true, or shorter samples."
        ) from error
    message = (
        f"Rank {rank} ran out of memory on {failed} samples in one pass, and now takes {smaller} at a time. "
        "The batch is the same. Set that worker's micro_batch_size to start there."
    )
    return smaller, Note(severity="warning", code="out-of-memory", rank=rank, message=message)

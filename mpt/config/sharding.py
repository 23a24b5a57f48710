"""Which kinds of sharding and offload a config allows. Its validation and the memory planner both ask."""

import functools
import importlib.metadata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from mpt.config.section import Conflict

if TYPE_CHECKING:
    from mpt.config.root import Config

Sharding = Literal["none", "optimizer", "pipeline", "full"]
Offload = Literal["none", "frozen", "optimizer", "weights"]
Mode = tuple[Sharding, Offload]

# Of two that are about as fast, the planner takes the earlier.
MODES: tuple[Mode, ...] = (
    ("none", "none"),
    ("optimizer", "none"),
    ("pipeline", "none"),
    ("none", "frozen"),
    ("optimizer", "optimizer"),
    ("full", "none"),
    ("full", "weights"),
)


def allowed_modes(config: "Config") -> tuple[Mode, ...]:
    """Return the pairs of sharding and offload that agree with everything the user has set."""
    return tuple(mode for mode in _asked_for(config) if why_not(config, mode) is None)


def is_named(config: "Config", mode: Mode) -> bool:
    """Return whether the user chose this mode by a key, so that `auto` did not."""
    return _asked_for(config)[:1] == [mode] or config.distributed.sharding == mode[0] != "none"


def mode_name(mode: Mode) -> str:
    sharding, offload = mode
    return f"sharding: {sharding}" if offload == "none" else f"offload: {offload}"


def sharding_conflicts(config: "Config") -> Iterator[Conflict]:
    section, asked = config.distributed, _asked_for(config)
    workers = section.workers if isinstance(section.workers, list) else []
    if section.offload != "frozen" and any(worker.streamed_blocks for worker in workers):
        yield (
            "distributed.workers",
            "streamed_blocks needs distributed.offload: frozen; set it, or remove them",
        )
    elif section.counts_blocks and not asked:
        yield "distributed.workers", "blocks goes with sharding: pipeline and no offload; remove one of them"
    elif not asked:
        needed = next(sharding for sharding, offload in MODES if offload == section.offload)
        yield (
            "distributed.offload",
            f"{section.offload} goes with sharding: {needed}, not {section.sharding}; "
            "leave distributed.sharding at auto",
        )
    elif not allowed_modes(config):
        key = "sharding" if section.sharding not in ("auto", "none") or section.counts_blocks else "offload"
        value = asked[0][key == "offload"]
        yield f"distributed.{key}", f"{value} cannot be combined with {why_not(config, asked[0])}"


def why_not(config: "Config", mode: Mode) -> str | None:
    """Return the setting that rules a mode out, with the reason and what to do; None if none does."""
    sharding, offload = mode
    if sharding == "none":
        return _why_not_streaming(config) if offload == "frozen" else None
    optimizer = config.optimizer
    if config.distributed.policy == "el-che":
        return (
            "policy: el-che, whose workers each keep a whole model and optimizer between syncs; "
            "use policy: balanced"
        )
    if sharding == "pipeline" and config.batch_loss:
        return "batch_loss, which needs the features of all passes before any backward pass; remove one"
    if sharding == "pipeline" and config.train.compile:
        return "train.compile, since a stage runs only a part of the model; remove one of the two"
    if sharding == "pipeline" and config.preview:
        return "preview, which runs the whole model on one worker; remove one of the two"
    if sharding == "full" and optimizer.name not in ("adamw", "adam", "sgd"):
        setting = f"optimizer.name: {optimizer.name}" if optimizer.name else "optimizer.target"
        return (
            f"{setting}, whose update needs whole tensors where a worker has only parts; "
            "use adamw, adam or sgd, or sharding: optimizer"
        )
    if sharding == "full" and config.train.compile:
        return "train.compile, since compiled blocks cannot wait for their shards; remove one of the two"
    if sharding == "full" and _torch_release() < (2, 13):
        return (
            "a torch before 2.13, whose FSDP2 hangs on parameters that only some workers use; upgrade torch"
        )
    if sharding == "full" and config.model.quantize:
        return "model.quantize, since quantized weights cannot be cut into shards; remove one of the two"
    if sharding == "full" and config.precision.cast_model:
        return (
            "precision.cast_model, since shards are gathered in fp32 so that each worker can keep "
            "its own precision; remove precision.cast_model"
        )
    return None


def _why_not_streaming(config: "Config") -> str | None:
    if config.model.hf and not (config.model.lora or config.model.freeze):
        return "a full fine-tune, which has no frozen weights; set model.lora, or use offload: optimizer"
    if config.precision.gradient_checkpointing not in (None, True):
        return "this precision.gradient_checkpointing, since streamed blocks are recomputed; remove that key"
    if config.train.compile:
        return "train.compile, since compiled blocks cannot wait for their weights; remove one of the two"
    return None


@functools.cache
def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.metadata.version("torch").split(".")[:2])


def _asked_for(config: "Config") -> list[Mode]:
    section = config.distributed
    return [
        (sharding, offload)
        for sharding, offload in MODES
        if section.sharding in ("auto", sharding) and section.offload in ("auto", offload)
        if sharding == "pipeline" or not section.counts_blocks
    ]

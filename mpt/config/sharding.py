"""Which kinds of sharding and offload a config allows. Its validation and the memory planner both ask."""

import functools
import importlib.metadata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from mpt.config.section import Conflict

if TYPE_CHECKING:
    from mpt.config.root import Config

Sharding = Literal["none", "optimizer", "full"]
Offload = Literal["none", "optimizer", "weights"]

MODES: tuple[tuple[Sharding, Offload], ...] = (
    ("none", "none"),
    ("optimizer", "none"),
    ("optimizer", "optimizer"),
    ("full", "none"),
    ("full", "weights"),
)


def allowed_modes(config: "Config") -> tuple[tuple[Sharding, Offload], ...]:
    """The pairs of sharding and offload that agree with everything the user has set."""
    return tuple(mode for mode in _asked_for(config) if why_not(config, mode[0]) is None)


def sharding_conflicts(config: "Config") -> Iterator[Conflict]:
    section, asked = config.distributed, _asked_for(config)
    key = "offload" if section.sharding == "auto" or not asked else "sharding"
    if not asked:
        needed = next(sharding for sharding, offload in MODES if offload == section.offload)
        yield (
            "distributed.offload",
            f"{section.offload} goes with sharding: {needed}, not {section.sharding}; "
            "leave distributed.sharding at auto",
        )
    elif not allowed_modes(config):
        reason = why_not(config, asked[0][0])
        yield f"distributed.{key}", f"{getattr(section, key)} cannot be combined with {reason}"


def why_not(config: "Config", sharding: Sharding) -> str | None:
    """The setting that rules a kind of sharding out, with the reason and what to do; None if none does."""
    if sharding == "none":
        return None
    optimizer = config.optimizer
    if config.distributed.policy == "el-che":
        return (
            "policy: el-che, whose workers each keep a whole model and optimizer between syncs; "
            "use policy: balanced"
        )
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


@functools.cache
def _torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.metadata.version("torch").split(".")[:2])


def _asked_for(config: "Config") -> list[tuple[Sharding, Offload]]:
    section = config.distributed
    return [
        (sharding, offload)
        for sharding, offload in MODES
        if section.sharding in ("auto", sharding) and section.offload in ("auto", offload)
    ]

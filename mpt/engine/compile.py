"""`train.compile`: compiling the model in place, whole or a block at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mpt.devices.local import device_for
from mpt.precision.mode import Precision
from mpt.precision.modules import repeated_blocks
from mpt.runs.events import Note

CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def compile_model(
    model: nn.Module, mode: bool | str, precision: Precision, rank: int, sums_in_buckets: bool
) -> list[Note]:
    """Compile the model, by blocks where that lets buckets be summed during the backward pass.

    A compiled backward pass hands over all of its gradients at its end.
    """
    if reason := device_for(precision.device).why_not_compile():
        message = f"Rank {rank} runs uncompiled: {reason}."
        return [Note(severity="info", code="not-compiled", rank=rank, message=message)]
    # Inductor's disk cache cannot see fp32_ops.
    torch.compiler.config.cache_key_tag += repr(precision)
    blocks = _identical_blocks(model) if sums_in_buckets and mode not in CUDA_GRAPH_MODES else []
    for part in blocks or [model]:
        if type(part).forward.__module__.startswith("torch."):
            # Compilation starts at the first frame that is not torch's own, and nn.Sequential has none.
            part.forward = functools.partial(_traced_forward, part.forward)
        part.compile(mode=mode if isinstance(mode, str) else None)
    if rank or not sums_in_buckets:
        return []
    message = (
        f"The model's {len(blocks)} repeated blocks are compiled one by one, and the rest of it is not, so "
        "that gradients are summed during the backward pass."
        if blocks
        else "The model is compiled whole, so gradients are summed after the backward pass, not during it."
    )
    return [Note(severity="info", code="compiled", message=message)]


def _traced_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _identical_blocks(model: nn.Module) -> list[nn.Module]:
    """A transformer's layers, say, if they hold most of the trainable weights. They share one compilation."""
    kinds: dict[object, list[nn.Module]] = defaultdict(list)
    for block in repeated_blocks(model):
        kinds[type(block), tuple(parameter.shape for parameter in block.parameters())].append(block)
    blocks = max(kinds.values(), key=lambda alike: _trainable(*alike), default=[])
    return blocks if len(blocks) > 1 and 2 * _trainable(*blocks) > _trainable(model) else []


def _trainable(*modules: nn.Module) -> int:
    return sum(p.numel() for module in modules for p in module.parameters() if p.requires_grad)

"""Keeping a transformers KV cache out of checkpointed layers, whose second pass would extend it again."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

_CACHE_ARGUMENTS = ("use_cache", "past_key_values", "cache_params")


def makes_cache(module: nn.Module) -> bool:
    """Whether it is a transformers model that makes a cache unless it is told not to."""
    return hasattr(module, "config") and "use_cache" in inspect.signature(module.forward).parameters


def forward_without_cache(names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with `use_cache=False` in training, unless the caller asks for a cache or brings one."""
    if torch.is_grad_enabled():
        given = dict(zip(names, args, strict=False))
        if "use_cache" not in given and all((given | kwargs).get(name) is None for name in _CACHE_ARGUMENTS):
            kwargs["use_cache"] = False
    return forward(*args, **kwargs)


def holds_cache(arguments: Iterable[Any]) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and any(isinstance(each, caches.Cache) for each in arguments)

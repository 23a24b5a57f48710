"""A model's weights with any LoRA adapter folded in, computed one module at a time.

The model's own tensors stay as they are, mapped from their files. peft merges a copy of each adapted module,
at the moment when its weights are written.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mpt.checkpoint.export import cast_weight
from mpt.checkpoint.tensors import LazyTensor
from mpt.errors import InputError
from mpt.models.lora import is_transformers_model
from mpt.models.mapped import release_pages, unmap_read_pages
from mpt.models.quantize import marked_layers, round_layers

_SWEEP_EVERY = 8  # tensors


class LastGroup:
    """Computes tensors that come in groups, and keeps only the group that was last asked for."""

    def __init__(self, compute: Callable[[Any], dict[str, Tensor]]) -> None:
        self._compute = compute
        self._kept: dict[Any, dict[str, Tensor]] = {}

    def take(self, group: Any, name: str) -> Tensor:
        if name not in self._kept.get(group, ()):
            self._kept.clear()  # first, so that two groups are never held
            self._kept[group] = self._compute(group)
        return self._kept[group].pop(name)


def merge_lazily(model: Any) -> tuple[Any, dict[str, LazyTensor]]:
    """Take any adapter off `model`. Return the plain model, and the `state_dict` that it is to be saved with.

    Only that `state_dict` has the merged values. Weights that the adapter has made unequal are untied.
    """
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    changed = _changed_modules(plain)
    for name, module in changed.items():
        plain.set_submodule(name, _unwrap(_copy(module, lambda weight: weight), merge=False))
    merged = LastGroup(lambda name: _unwrap(fp32_copy(changed[name]), merge=True).state_dict())
    owners = {
        f"{name}.{key}": (name, key) for name in changed for key in plain.get_submodule(name).state_dict()
    }
    weights, uses = {}, collections.defaultdict(list)
    for name, tensor in plain.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            uses[id(tensor)].append(name)
            weights[name] = (
                LazyTensor(tensor.shape, tensor.dtype, functools.partial(merged.take, *owners[name]))
                if name in owners
                else lazy_weight(tensor)
            )
    for first, *others in uses.values():
        wrappers = [changed[owners[name][0]] for name in (first, *others) if name in owners]
        if wrappers and not all(_equal(weights[first].load(), weights[name].load()) for name in others):
            _untie(plain, by_lora=any(hasattr(type(wrapper), "get_base_layer") for wrapper in wrappers))
    stored, count = list(plain.parameters()), itertools.count(1)

    def load(name: str) -> Tensor:
        if next(count) % _SWEEP_EVERY == 0:  # reading a tensor also maps some pages of its neighbours
            unmap_read_pages(stored)
        return weights[name].load()

    return plain, {n: LazyTensor(w.shape, w.dtype, functools.partial(load, n)) for n, w in weights.items()}


def lazy_weight(tensor: Tensor) -> LazyTensor:
    """Return a tensor that is copied when it is needed, and leaves no page of its file in memory."""
    return LazyTensor(tensor.shape, tensor.dtype, lambda: _read(tensor, tensor.dtype))


def cast_lazily(weights: dict[str, LazyTensor], dtype: torch.dtype) -> dict[str, LazyTensor]:
    def load(name: str) -> Tensor:
        return cast_weight(name, weights[name].load(), dtype)

    return {
        name: LazyTensor(lazy.shape, dtype, functools.partial(load, name))
        if lazy.dtype.is_floating_point
        else lazy
        for name, lazy in weights.items()
    }


def fp32_copy(module: nn.Module) -> Any:
    """Return a copy of a module in fp32. Layers that trained quantized get the values that this leaves."""

    def widened(weight: nn.Parameter) -> nn.Parameter:
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        return nn.Parameter(_read(weight, dtype), requires_grad=False)

    round_layers(copied := _copy(module, widened))
    return copied


def _read(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    values = tensor.detach().to(dtype, copy=True)
    release_pages([tensor])
    return values


def _equal(first: Tensor, second: Tensor) -> bool:
    rows = zip(*(torch.atleast_1d(tensor).split(1024) for tensor in (first, second)), strict=True)
    return all(torch.equal(ours.float(), theirs.float()) for ours, theirs in rows)


def _copy(module: nn.Module, replace: Callable[[nn.Parameter], nn.Parameter]) -> Any:
    return copy.deepcopy(module, {id(weight): replace(weight) for weight in module.parameters()})


def _changed_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules that peft has wrapped, or that trained quantized."""
    marked, found = marked_layers(model), {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inside and (name in marked or _is_wrapper(module)):
            found[name] = module
            inside.update(module.modules())
    return found


def _is_wrapper(module: nn.Module) -> bool:
    return any(
        hasattr(type(module), name) for name in ("get_base_layer", "unload_and_optionally_merge_module")
    )


@torch.no_grad()
def _unwrap(module: Any, merge: bool) -> nn.Module:
    """Do to one module what peft's `merge_and_unload`, or its `unload`, does to each."""
    if hasattr(type(module), "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if not _is_wrapper(module):
        return module
    if merge:
        module.merge()
    return module.get_base_layer()


def _untie(model: Any, by_lora: bool) -> None:
    """Keep `from_pretrained` from tying the weights again."""
    if not is_transformers_model(model):
        raise InputError(
            "this adapter changes one use of a tied weight, which the model's own state_dict cannot hold. "
            "Export the adapter, without --merge."
        )
    if model.config.is_encoder_decoder and by_lora:
        raise InputError(
            "this adapter changes one use of a tied weight, such as lm_head, and a merged encoder-decoder "
            "cannot hold that. Export the adapter, without --merge."
        )
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}

"""Per-module settings, applied in place: the model keeps its classes and its parameter names."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from mpt.config.globs import select
from mpt.devices.kinds import KINDS
from mpt.errors import InputError
from mpt.precision.autocast import AutocastState, autocast_state
from mpt.precision.emulation import HALVES, widen
from mpt.precision.kv_cache import forward_without_cache, holds_cache, makes_cache
from mpt.precision.replay import fp32_weights

_FP32_KEY = "precision.fp32_modules"
_CHECKPOINT_KEY = "precision.gradient_checkpointing"
_being_recomputed = ContextVar("being_recomputed", default=False)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def _matching(model: nn.Module, globs: Sequence[str], key: str) -> list[nn.Module]:
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    return [modules[name] for name in select(list(globs), list(modules), key)] if globs else []


def _callable_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Each module once. A container that is never called, such as a ModuleList, stands for its members."""
    parts: list[nn.Module] = []
    for module in modules:
        is_container = type(module).forward is nn.Module.forward
        parts += _callable_parts(module.children()) if is_container else [module]
    return list(dict.fromkeys(parts))


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {each for module in modules for each in module.modules() if each is not module}
    return [module for module in modules if module not in inner]


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    # Unlike a closure, a partial follows its module through copy.deepcopy.
    wrapped = functools.partial(wrapper, *bound, module.forward)
    module.forward = functools.update_wrapper(wrapped, module.forward)


def _fp32_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(widen, (args, kwargs))
    devices = {each.device.type for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
    return _without_autocast(["cpu"] if devices == {"cpu"} else list(KINDS), forward, args, kwargs)


def _without_autocast(kinds: list[str], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `forward` with autocast off on these kinds of device. torch.compile cannot trace an ExitStack."""
    if not kinds:
        return forward(*args, **kwargs)
    with torch.autocast(kinds[0], enabled=False):
        return _without_autocast(kinds[1:], forward, args, kwargs)


def keep_fp32(model: nn.Module, globs: Sequence[str]) -> None:
    """Run the matching modules in fp32 under any autocast: their weights, inputs and outputs."""
    for module in _callable_parts(_matching(model, globs, _FP32_KEY)):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in HALVES:
                tensor.data = tensor.data.float()
        _wrap_forward(module, _fp32_forward)


@contextmanager
def trying_fp32(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """`keep_fp32` for the modules of exactly these names, undone on exit."""
    with ExitStack() as undo:
        for module in _callable_parts(model.get_submodule(name) for name in names):
            undo.enter_context(fp32_weights(module))
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(delattr, module, "forward")
            _wrap_forward(module, _fp32_forward)
        yield


def fp32_members(model: nn.Module, globs: Sequence[str]) -> set[nn.Module]:
    """The matching modules and everything inside them."""
    return {each for module in _matching(model, globs, _FP32_KEY) for each in module.modules()}


def _is_norm(module: nn.Module) -> bool:
    # Model libraries write their own norms: LlamaRMSNorm, T5LayerNorm, LayerNorm2d.
    named_so = type(module).__name__.rstrip("123d").endswith("Norm")
    return isinstance(module, _NORMS) or (named_so and all(each.ndim <= 1 for each in module.parameters()))


def fp32_parameters(model: nn.Module, globs: Sequence[str] = ()) -> set[str]:
    """The parameters that stay fp32 when weights are cast: norms' and `globs`', under every tied name."""
    modules = fp32_members(model, globs).union(filter(_is_norm, model.modules()))
    kept = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    return {name for name, each in model.named_parameters(remove_duplicate=False) if each in kept}


@contextmanager
def _recomputing(module: nn.Module, state: AutocastState, buffers: dict[str, Tensor]) -> Iterator[None]:
    """Run the module on copies of its buffers as the first pass found them, so none is updated twice."""
    with ExitStack() as undo, state.restore():
        for name, before in buffers.items():
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, before.clone())
        yield


def _checkpointed_forward(
    module: nn.Module, unless_nested: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or (unless_nested and _being_recomputed.get()):
        return forward(*args, **kwargs)
    if holds_cache((*args, *kwargs.values())):
        warnings.warn(
            f"{_CHECKPOINT_KEY} saves no memory in a pass that uses a KV cache. Pass use_cache=False.",
            stacklevel=1,
        )
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    tensors = (each for each in (*args, *kwargs.values(), *module.parameters()) if isinstance(each, Tensor))
    state = autocast_state(next((each.device for each in tensors if not each.is_cpu), "cpu"))
    # Statistics are vectors. Larger buffers are masks and tables, which a copy would only multiply.
    buffers = {name: each.clone() for name, each in module.named_buffers() if each.ndim <= 1}
    names, passes = list(kwargs), 0

    def run(*values: Any) -> Any:
        nonlocal passes
        passes += 1
        named = dict(zip(names, values[len(args) :], strict=True))
        with ExitStack() as undo:
            undo.callback(_being_recomputed.reset, _being_recomputed.set(True))
            if passes > 1:
                undo.enter_context(_recomputing(module, state, buffers))
            return forward(*values[: len(args)], **named)

    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def recompute(module: nn.Module, unless_nested: bool = False) -> None:
    """Run the module again in the backward pass. With `unless_nested`, not inside another that is."""
    _wrap_forward(module, _checkpointed_forward, module, unless_nested)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the model's lists of layers that have layers of their own. They may be nested."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    members = _callable_parts(member for each in lists for member in each.children())
    blocks = [member for member in members if next(member.children(), None) is not None]
    return blocks or [member for member in members if next(member.parameters(), None) is not None]


def checkpoint_modules(model: nn.Module, globs: Sequence[str] | bool) -> None:
    """Recompute the matching modules in the backward pass, in place of keeping their activations.

    `True` picks the model's repeated blocks. Of nested matches, the outermost counts.
    """
    if globs is True:
        chosen = repeated_blocks(model)
        if not chosen:
            raise InputError(
                f"{_CHECKPOINT_KEY}: true looks for blocks in an nn.ModuleList or nn.Sequential, and this "
                'model has none; name the modules instead, as in ["encoder", "decoder"]'
            )
    else:
        chosen = _callable_parts(_matching(model, globs or (), _CHECKPOINT_KEY))
    for module in outermost(chosen):
        recompute(module)
    for module in filter(makes_cache, model.modules()):
        if not set(chosen).isdisjoint(module.modules()):
            _wrap_forward(module, forward_without_cache, list(inspect.signature(module.forward).parameters))

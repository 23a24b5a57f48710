"""Rotary position embeddings in three operations each way, in place of transformers' dozen."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

NAME = "apply_rotary_pos_emb"  # the function of its own file that an attention layer calls


def rotary_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """For each attention layer that rotates as Llama's does."""
    return {
        module: functools.partial(_forward, module) for module in model.modules() if _fused_forward(module)
    }


def rotates_alike(model: nn.Module) -> bool:
    """Whether the functions that would be replaced give our result, on random values in fp32."""
    layers = {type(module) for module in rotary_forwards(model)}
    query, cos, sin = torch.randn(3, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    try:
        found = [
            inspect.unwrap(each.forward).__globals__[NAME](query, query, cos[0], sin[0]) for each in layers
        ]
        return all(
            torch.allclose(own, _Rotate.apply(query, query, cos, sin)[0], atol=1e-5) for own, _ in found
        )
    except Exception:  # a model's own code may refuse in any way
        return False


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    fused = _fused_forward(module) if torch.is_grad_enabled() else None
    return (fused or type(module).forward)(module, *args, **kwargs)


def _fused_forward(module: nn.Module) -> Callable[..., Any] | None:
    layer: type = type(module)
    return _with_fused_rotation(layer)


@functools.cache
def _with_fused_rotation(layer: Any) -> Callable[..., Any] | None:
    """A copy of the layer's forward that finds our function under that name. Other models are untouched."""
    forward = inspect.unwrap(layer.forward)
    if not isinstance(forward, types.FunctionType) or NAME not in forward.__code__.co_names:
        return None
    if (own := forward.__globals__.get(NAME)) is None:
        return None
    names = forward.__globals__ | {NAME: functools.partial(_rotate_both, own)}
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotate_both(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or args[0].shape[-1] != args[2].shape[-1] or args[2].requires_grad:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    return _Rotate.apply(query, key, cos[:, None], sin[:, None])


def _rotated(x: Tensor, cos: Tensor, for_first: Tensor, for_second: Tensor, sign: int) -> Tensor:
    output = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), output.chunk(2, -1)
    new_first.addcmul_(second, for_first, value=-sign)
    new_second.addcmul_(first, for_second, value=sign)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        first, second = sin.chunk(2, -1)
        ctx.save_for_backward(cos, first, second)
        rotated = _rotated(query, cos, first, second, 1), _rotated(key, cos, first, second, 1)
        ctx.mark_non_differentiable(
            *(x for x, needs in zip(rotated, ctx.needs_input_grad, strict=False) if not needs)
        )
        return rotated

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, first, second = ctx.saved_tensors
        pairs = zip(gradients, ctx.needs_input_grad, strict=False)
        return (
            *(_rotated(each, cos, second, first, -1) if needs else None for each, needs in pairs),
            None,
            None,
        )

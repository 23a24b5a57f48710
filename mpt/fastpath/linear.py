"""A linear layer and its LoRA adapter as one autograd function, which stores as little as it can."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Remaker:
    """Makes a tensor again in the backward pass, once for all the layers that took it."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.takers = 0
        self._function = function
        self._made: Tensor | None = None

    def take(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        made = self._made
        if made is None or made.dtype != dtype:
            made = self._function(*inputs).to(dtype)
        self.takers -= 1
        self._made = made if self.takers > 0 else None
        return made


class Recipe(NamedTuple):
    """How to make a tensor again, cheaply, from tensors that the backward pass keeps anyway."""

    remaker: Remaker
    inputs: tuple[Tensor, ...]
    version: int  # of the tensor. A later write in place leaves the recipe stale


def recomputable(tensor: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Mark `tensor` as `function(*inputs)`, so that a fused linear layer that takes it need not store it."""
    if torch.is_grad_enabled():
        tensor.recipe = Recipe(Remaker(function), inputs, tensor._version)  # type: ignore[attr-defined]
    return tensor


def is_plain_linear(module: Any) -> bool:
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product would run on this input."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = tensor.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else contextlib.nullcontext()
    )


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`x @ weight.T + bias + scale * x @ down.T @ up.T`, where `down` and `up` are LoRA's A and B."""
    dtype = compute_dtype(x)
    with without_autocast(x):
        return _FusedLinear.apply(x, weight, bias, down, up, scale, dtype, _recipe(x))


def add_adapter(output: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """`output + scale * x @ down.T @ up.T`, for a base layer that has to be called by itself."""
    dtype = compute_dtype(x)
    with without_autocast(x):
        return _FusedLinear.apply(x, None, output, down, up, scale, dtype, _recipe(x)).to(output.dtype)


def _recipe(x: Tensor) -> Recipe:
    base = x._base
    reshaped = base is not None and base.numel() == x.numel() and base.is_contiguous() and x.is_contiguous()
    recipe = getattr(base if reshaped and hasattr(base, "recipe") else x, "recipe", None)
    return recipe if recipe and recipe.version == x._version else Recipe(Remaker(lambda kept: kept), (x,), 0)


class _FusedLinear(torch.autograd.Function):
    """Without a `weight`, `bias` is the base layer's whole output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Any,
        bias: Any,
        down: Any,
        up: Any,
        scale: float,
        dtype: Any,
        recipe: Recipe,
    ) -> Tensor:
        rows, narrow = x.reshape(-1, x.shape[-1]).to(dtype), None
        if weight is None:
            output = bias.reshape(-1, len(up)).to(dtype, copy=True)
        else:
            output = F.linear(rows, weight.to(dtype), None if bias is None else bias.to(dtype))
        if down is not None:
            narrow = down.to(dtype) @ rows.T
            torch.addmm(output, narrow.T, up.to(dtype).T, alpha=scale, out=output)
        needs_x = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        ctx.save_for_backward(weight, down, up, narrow, *(recipe.inputs if needs_x else ()))
        ctx.remaker, ctx.scale, ctx.shape = recipe.remaker, scale, x.shape
        recipe.remaker.takers += needs_x
        # Autograd forbids writing in place to a view that a custom function returns, and models do.
        return output.view(*x.shape[:-1], output.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, narrow, *inputs = ctx.saved_tensors
        needs, dtype, gradient = ctx.needs_input_grad, whole.dtype, whole.reshape(-1, whole.shape[-1])
        rows: Any = ctx.remaker.take(inputs, dtype).reshape(-1, ctx.shape[-1]) if inputs else None
        for_x: Any = gradient @ weight.to(dtype) if needs[0] and weight is not None else None
        for_weight = gradient.T @ rows if needs[1] else None
        for_bias = (whole if weight is None else gradient.sum(0)) if needs[2] else None
        for_down = for_up = None
        if down is not None:
            # Each product has the rank as its rows: a CPU's BLAS is several times slower the other way.
            through = (up.to(dtype).T.contiguous() @ gradient.T).mul_(ctx.scale)
            if for_x is not None:
                torch.addmm(for_x, through.T, down.to(dtype), out=for_x)
            elif needs[0]:
                for_x = through.T @ down.to(dtype)
            for_down = through @ rows if needs[3] else None
            for_up = (narrow @ gradient).mul_(ctx.scale).T if needs[4] else None
        for_x = for_x.view(ctx.shape) if needs[0] else None
        return for_x, for_weight, for_bias, for_down, for_up, None, None, None

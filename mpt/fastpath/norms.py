"""A leaner forward method for RMS norms that are laid out like Llama's. Their statistics are always fp32."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.devices.local import device_for
from mpt.fastpath.linear import compute_dtype, is_plain_linear, recomputable, without_autocast

_BLOCK = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
_HEAD_NORMS = {"q_norm", "k_norm"}
_PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")}


def llama_norms(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("RMSNorm")
        and hasattr(module, "variance_epsilon")
        and [weight.ndim for weight in module.parameters()] == [1]
        and hasattr(module, "weight")
    ]


def norm_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    before_products = {norm for module in model.modules() for norm in _norms_before_products(module)}
    return {norm: functools.partial(_rms_norm, norm, norm in before_products) for norm in llama_norms(model)}


def normalizes_alike(model: nn.Module) -> bool:
    """Return whether the norms that would be replaced give our result, on random values in fp32."""
    generator, kinds = torch.Generator().manual_seed(0), {}
    for module in llama_norms(model):
        settings = [each for each in vars(module).items() if isinstance(each[1], int | float | str)]
        kinds[type(module), module.weight.shape, *settings] = module
    for module in kinds.values():
        weight, *rows = torch.randn(3, *module.weight.shape, generator=generator)
        twin, x = copy.copy(module), torch.stack(rows)[None]
        twin._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
        try:
            if not torch.allclose(type(twin).forward(twin, x), _rms_norm(twin, False, x), atol=1e-4):
                return False
        except Exception:  # a model's own code may refuse in any way
            return False
    return True


def _norms_before_products(block: Any) -> list[nn.Module]:
    """Return the norms of a block like Llama's, whose outputs autocast rounds before any other use.

    A layer that is quantized, or kept in fp32, would compute in another type if it were given another.
    """
    if block._modules.keys() != _BLOCK:
        return []
    norms = [block.input_layernorm, block.post_attention_layernorm]
    for part in (block.self_attn, block.mlp):
        if "forward" in vars(part):
            return []
        for name, layer in part.named_children():
            if name in _HEAD_NORMS:
                norms.append(layer)
            elif name not in ("act_fn", "activation_fn"):
                base = getattr(layer, "base_layer", layer)
                if name not in _PROJECTIONS or "forward" in vars(layer) or not is_plain_linear(base):
                    return []
    return norms


def _rms_norm(module: Any, before_products: bool, x: Tensor) -> Tensor:
    """With `before_products`, the output is rounded once here, and not by each layer that takes it."""
    weight, eps, fuses = module.weight, module.variance_epsilon, device_for(x.device).fuses_rms_norm
    dtype = torch.promote_types(x.dtype, weight.dtype)
    # fp16 on a CPU is there to find overflows and not to be fast, so its gradients meet in fp32.
    if before_products and torch.is_autocast_enabled(x.device.type):
        dtype = compute_dtype(x) if fuses or compute_dtype(x) == torch.bfloat16 else dtype
    if x.dtype == dtype and not weight.requires_grad:
        weight = weight.to(dtype)  # as the frozen weights of the linear layers are
    with without_autocast(x):
        if fuses and x.dtype == weight.dtype:
            fused = functools.partial(_fused, eps)
            return recomputable(fused(x, weight).to(dtype), fused, x, weight)
        size = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
        factor = size.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        if x.dtype == weight.dtype == torch.bfloat16 and not weight.requires_grad and x.is_cpu:
            return recomputable(_FrozenBf16Norm.apply(x, factor, weight), _normed_in_bf16, x, factor, weight)
        return recomputable(_RmsNorm.apply(x, factor, weight).to(dtype), _normed, x, factor, weight)


def _fused(eps: float, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _normed(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    unit = (x * factor).to(x.dtype)
    return unit.mul_(weight) if unit.dtype == weight.dtype else unit * weight


class _RmsNorm(torch.autograd.Function):
    """`factor` is one over each token's root mean square. Its part of the gradient is included in x's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, factor, weight)
        return _normed(x, factor, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, factor, weight = ctx.saved_tensors
        gradient, weight, unit = gradient.float(), weight.float(), x * factor
        product = gradient * unit
        for_weight = product.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[2] else None
        along = (product @ weight)[..., None].div_(-len(weight))
        return unit.mul_(along).addcmul_(gradient, weight).mul_(factor), None, for_weight


def _normed_in_bf16(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    """Scale each token by its factor with batch norm's kernel, to which the tokens are channels."""
    scales, tokens = factor.flatten(), x.reshape(1, -1, len(weight))
    means, variances = torch.zeros_like(scales), torch.ones_like(scales)
    unit = torch.native_batch_norm(tokens, scales, None, means, variances, False, 0.0, 0.0)[0]
    return unit.mul_(weight).view(x.shape).detach()  # a custom function's output must not be a view


class _FrozenBf16Norm(torch.autograd.Function):
    """`_RmsNorm` without fp32 copies of the tokens, on a CPU, where torch has no kernel for an RMS norm.

    The kernels of other norms read bf16, compute in fp32 and write bf16.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, factor, weight)
        return _normed_in_bf16(x, factor, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, factor, weight = ctx.saved_tensors
        for_x = torch.ops.aten.native_layer_norm_backward(
            gradient,
            x,
            weight.shape,
            torch.zeros_like(factor),
            factor,
            weight.float(),
            None,
            [True, False, False],
        )[0]
        # That is the gradient of a layer norm whose mean is zero, which has taken out the gradient's mean.
        mean = (gradient @ weight)[..., None] * factor / len(weight)
        return for_x.add_(mean.to(for_x.dtype)), None, None

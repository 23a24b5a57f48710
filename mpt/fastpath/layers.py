"""Leaner forward methods for a transformer's linear layers, RMS norms and gated MLPs.

They are set on the instances, so the model keeps its classes, its names and its state dict.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.fastpath.linear import add_adapter, fused_linear, recomputable

Forwards = dict[nn.Module, Callable[..., Any]]


def is_plain_linear(module: Any) -> bool:
    return type(module).forward is nn.Linear.forward and "forward" not in vars(module)


def linear_forwards(model: nn.Module) -> Forwards:
    """For each LoRA layer, and each linear layer that trains."""
    forwards: Forwards = {}
    within: set[nn.Module] = set()
    for module in model.modules():
        if hasattr(module, "lora_A"):
            within.update(module.modules())
            if _is_plain_lora(module):
                forwards[module] = functools.partial(_lora, module)
        elif module not in within and is_plain_linear(module) and module.weight.requires_grad:
            forwards[module] = functools.partial(_linear, module)
    return forwards


def norm_forwards(model: nn.Module) -> Forwards:
    """For each RMS norm that is laid out like Llama's."""
    return {
        module: functools.partial(_rms_norm, module)
        for module in model.modules()
        if type(module).__name__.endswith("RMSNorm")
        and hasattr(module, "variance_epsilon")
        and [weight.ndim for weight in module.parameters()] == [1]
        and hasattr(module, "weight")
    }


def normalizes_alike(model: nn.Module) -> bool:
    """Whether the norms that would be replaced give our result, on random values in fp32."""
    generator = torch.Generator().manual_seed(0)
    for module in norm_forwards(model):
        weight, *rows = torch.randn(3, *cast(Tensor, module.weight).shape, generator=generator)
        twin, x = copy.copy(module), torch.stack(rows)[None]
        twin._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
        try:
            if not torch.allclose(type(twin).forward(twin, x), _rms_norm(twin, x), atol=1e-4):
                return False
        except Exception:  # a model's own code may refuse in any way
            return False
    return True


def mlp_forwards(model: nn.Module) -> Forwards:
    """For each SwiGLU block that is laid out like Llama's."""
    return {module: functools.partial(_swiglu_mlp, module) for module in model.modules() if is_swiglu(module)}


def liger_forwards(model: nn.Module) -> Forwards:
    """Norms and MLPs on Liger's Triton kernels. They keep the activations that mpt's own do, and no more."""
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def norm(module: Any, x: Tensor) -> Tensor:
        normed = functools.partial(liger_rms_norm, eps=module.variance_epsilon, in_place=False)
        return recomputable(normed(x, module.weight), normed, x, module.weight)

    def mlp(module: Any, x: Tensor) -> Tensor:
        gate, up = module.gate_proj(x), module.up_proj(x)
        return module.down_proj(recomputable(liger_swiglu(gate, up), liger_swiglu, gate, up))

    norms = {module: functools.partial(norm, module) for module in norm_forwards(model)}
    return norms | {module: functools.partial(mlp, module) for module in mlp_forwards(model)}


def is_swiglu(module: nn.Module) -> bool:
    """Its forward must name nothing else: the start-up check sees no dropout, and may reach no clamp."""
    children, parts = dict(module.named_children()), {"gate_proj", "up_proj", "down_proj", "act_fn"}
    if children.keys() != parts or not type(children["act_fn"]).__name__.startswith("SiLU"):
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or any(isinstance(constant, int | float) for constant in code.co_consts):
        return False
    return set(code.co_names) == parts


def _is_plain_lora(module: Any) -> bool:
    """One adapter on a linear layer, with no bias and no variant such as DoRA."""
    if not type(module).__name__.startswith("Linear") or len(module.lora_A) != 1 or module.lora_variant:
        return False
    (down,), (up,) = module.lora_A.values(), module.lora_B.values()
    return is_plain_linear(down) and is_plain_linear(up) and up.bias is None


def _linear(module: Any, x: Tensor) -> Tensor:
    return fused_linear(x, module.weight, module.bias)


def _lora(module: Any, x: Tensor) -> Tensor:
    ((name, down),) = module.lora_A.items()
    if module.disable_adapters or module.merged:
        return type(module).forward(module, x)
    base, dropped = module.base_layer, module.lora_dropout[name](x)
    adapter = down.weight, module.lora_B[name].weight, module.scaling[name]
    if dropped is x and is_plain_linear(base):
        return fused_linear(x, base.weight, base.bias, *adapter)
    return add_adapter(base(x), dropped, *adapter)


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    size = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
    factor = size.square_().div_(x.shape[-1]).add_(module.variance_epsilon).rsqrt_()
    return recomputable(_RmsNorm.apply(x, factor, module.weight), _normed, x, factor, module.weight)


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


def _swiglu_mlp(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    activated: list[Tensor] = []  # left by the last layer's backward pass for SwiGLU's, which comes next

    def remake(gate: Tensor, up: Tensor) -> Tensor:
        activated[:] = [F.silu(gate)]
        return activated[0] * up

    return module.down_proj(recomputable(_SwiGlu.apply(gate, up, activated), remake, gate, up))


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activated: list[Tensor]) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activated = activated
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        activated, for_gate = ctx.activated.pop() if ctx.activated else F.silu(gate), gradient * up
        torch.ops.aten.silu_backward(for_gate, gate, grad_input=for_gate)
        return for_gate, activated.mul_(gradient), None

"""Leaner forward methods for a transformer's linear layers and gated MLPs.

They are set on the instances, so the model keeps its classes, its names and its state dict.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.fastpath.linear import add_adapter, fused_linear, is_plain_linear, recomputable
from mpt.fastpath.norms import llama_norms

Forwards = dict[nn.Module, Callable[..., Any]]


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

    norms = {module: functools.partial(norm, module) for module in llama_norms(model)}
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

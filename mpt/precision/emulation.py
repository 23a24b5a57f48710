"""Half precision at near fp32 speed on a CPU that has no instructions for it.

Tensors really are fp16 or bf16, so they overflow and underflow as they would on a GPU. Only the
products are rerouted: half in, fp32 arithmetic, half out, as on a tensor core.
"""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

HALVES = (torch.float16, torch.bfloat16)

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
_PRODUCTS = frozenset(
    getattr(op, overload)
    for op in (
        _aten.mm,
        _aten.addmm,
        _aten.bmm,
        _aten.baddbmm,
        _aten.addbmm,
        _aten.mv,
        _aten.addmv,
        _aten.convolution,
        _aten.convolution_backward,
        _aten.mkldnn_rnn_layer,
        _aten.mkldnn_rnn_layer_backward,
        _aten._scaled_dot_product_flash_attention_for_cpu_backward,
        _ATTENTION,
    )
    for overload in ("default", "out")
    if overload in op.overloads()
)


def widen(value: Any) -> Any:
    """A half tensor as fp32; anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


class NeverCompiled:
    """Wraps what the dispatcher calls, which torch.compile would take for user code after a graph break.

    `torch.compiler.disable` imports torch._dynamo, which takes seconds, so it is applied only once something
    else has imported that. The choice is made by an attribute, since a function that took the tensors would
    be compiled itself.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._disabled = functools.cache(functools.partial(torch.compiler.disable, function))

    @property
    def __call__(self) -> Callable[..., Any]:
        return self._disabled() if "torch._dynamo" in sys.modules else self._function

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self.__call__, instance)


class EagerMode(TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which takes seconds."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class HalfEmulation(EagerMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile would leave the model uncompiled, in silence.
        return True

    @NeverCompiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or args[0].dtype not in HALVES:
            return func(*args, **kwargs)
        half = args[0].dtype
        options = {name: widen(value) for name, value in kwargs.items() if name != "out"}
        result = func.overloadpacket.default(*map(widen, args), **options)
        if "out" in kwargs:
            return kwargs["out"].resize_(result.shape).copy_(result)
        if func.overloadpacket is _ATTENTION:
            output, log_sum_exp = result  # the second is fp32 in the half kernel too
            return output.to(half), log_sum_exp
        if isinstance(result, Tensor):
            return result.to(half)
        return tuple(
            each.to(half) if each is not None and each.is_floating_point() else each for each in result
        )

"""Makes each category of `fp32_ops` mean the same on every device.

An op that a device's autocast leaves in half gets an autocast rule of ours, in torch's dispatcher.
So no other op pays anything, calls from inside torch's own functions are covered, and
torch.compile traces the casts. Outside mpt's autocast the rules pass their op through untouched.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from mpt.devices.kinds import is_host
from mpt.precision.emulation import NeverCompiled, widen

DEFAULT_FP32_OPS = ("loss", "softmax", "layer_norm", "batch_norm_stats")
# The names of torch's operators in each category. The last two never run under autocast.
CATEGORIES: dict[str, tuple[str, ...]] = {
    "loss": (
        "cross_entropy_loss",
        "nll_loss",
        "nll_loss2d",
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "huber_loss",
        "kl_div",
        "binary_cross_entropy_with_logits",
    ),
    "softmax": ("softmax", "log_softmax"),
    "layer_norm": ("layer_norm", "group_norm", "rms_norm"),
    "batch_norm_stats": ("batch_norm",),
    "embedding": ("embedding", "embedding_bag"),
    "reductions": (
        "sum",
        "nansum",
        "mean",
        "prod",
        "cumsum",
        "cumprod",
        "var",
        "std",
        "var_mean",
        "std_mean",
        "logsumexp",
        "linalg_vector_norm",
    ),
    "gradient_accumulation": (),
    "optimizer_update": (),
}


def checked_categories(names: Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := sorted(chosen - CATEGORIES.keys()):
        raise ValueError(f"unknown fp32_ops {', '.join(unknown)}; choose from {', '.join(CATEGORIES)}")
    return chosen


def _on_fp32_inputs(op: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return op(*args, **kwargs)  # the caller named a dtype, which torch's autocast obeys too
    return op(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})


def _embedding(op: Any, weight: Tensor, *args: Any) -> Any:
    # A lookup is exact. Only the sums of a dense gradient gain from an fp32 copy of the whole table.
    given = dict(zip((each.name for each in op._schema.arguments[1:]), args, strict=False))
    if weight.requires_grad and torch.is_grad_enabled() and not given.get("sparse"):
        return _on_fp32_inputs(op, weight, *args)
    return tree_map(widen, op(weight, *args))


def _batch_norm(op: Any, values: Tensor, *args: Any) -> Tensor:
    # The fused kernel keeps fp32 statistics over half values, provided that its other tensors are fp32.
    weight, bias, mean, variance = map(widen, args[:4])
    if weight is None:
        weight = torch.ones(values.shape[1], device=values.device, dtype=widen(values.new_empty(0)).dtype)
    output = op(values, weight, bias, mean, variance, *args[4:])
    for buffer, updated in zip(args[2:4], (mean, variance), strict=True):
        if buffer is not updated:
            buffer.copy_(updated)
    return output


_SPECIAL: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "embedding_bag": _embedding,
    "batch_norm": _batch_norm,
}


def _rule(op: Any, run: Callable[..., Any], device_type: str, applies: Callable[[], bool]) -> Any:
    @NeverCompiled
    def rule(*args: Any, **kwargs: Any) -> Any:
        listed = applies()
        if not listed and op is torch.ops.aten.cross_entropy_loss.default:
            return op.decompose(*args, **kwargs)  # its parts have autocast rules of torch's own
        torch.set_autocast_enabled(device_type, False)
        try:
            return run(op, *args, **kwargs) if listed else op(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device_type, True)

    return rule


def missing_rules(category: str, device_type: str) -> list[Any]:
    """The category's operators that nothing yet runs in fp32 under this device's autocast."""
    if category == "batch_norm_stats" and not is_host(device_type):
        return []  # GPU kernels keep fp32 statistics whatever they are given
    key = f"Autocast{device_type.upper()}"
    packets = [getattr(torch.ops.aten, name) for name in CATEGORIES[category]]
    ops = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [
        op
        for op in ops
        if torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and "name" not in op.name().lower()
        and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    ]


@functools.cache
def install_rules(category: str, device_type: str, listed: Callable[[str], bool]) -> torch.library.Library:
    """Register the rules once. They last as long as the library, which the cache keeps alive."""
    library = torch.library.Library("aten", "IMPL")
    for op in missing_rules(category, device_type):
        run = _SPECIAL.get(op.overloadpacket.__name__, _on_fp32_inputs)
        rule = _rule(op, run, device_type, functools.partial(listed, category))
        library.impl(op, rule, f"Autocast{device_type.upper()}")
    return library

"""An opt-in log of the ops that run, with the category and dtype of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mpt.precision.fp32_ops import CATEGORIES

_CATEGORY_OF = {
    **{op: category for category, ops in CATEGORIES.items() for op in ops},
    **dict.fromkeys(("cross_entropy", "binary_cross_entropy"), "loss"),
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"), "matmul"),
    **{f"conv{kind}{rank}d": "convolution" for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), "attention"),
    "linear": "linear",
    "norm": "reductions",
    "instance_norm": "batch_norm_stats",
}


@dataclass(frozen=True)
class OpEvent:
    op: str
    category: str  # one of fp32_ops; or matmul, linear, convolution, attention; or other
    dtype: torch.dtype  # of the result


class OpLog(TorchFunctionMode):
    """`with OpLog() as log:` fills `log.events`. Nothing is hooked outside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[OpEvent] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        name = getattr(func, "__name__", str(func)).strip("_")
        if isinstance(first, Tensor) and first.is_floating_point() and name != "get":
            self.events.append(OpEvent(name, _CATEGORY_OF.get(name, "other"), first.dtype))
        return result

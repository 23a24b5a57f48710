"""What one pass yields, and the reading of what users' functions return."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.data.batches import outline
from mpt.errors import InputError

ROWS = "mpt.rows"  # leads the name of a sum whose rows are joined over the passes, and not added


@dataclass(slots=True)
class LossOutput:
    loss: Tensor  # a mean
    weight: float | Tensor  # the number of items that were averaged
    scalars: dict[str, Tensor | float] = field(default_factory=dict)
    sums: dict[str, Tensor] = field(default_factory=dict)


def read_output(result: Any, samples: int, key: str) -> LossOutput:
    """`result` is the mean loss, or a mapping with it. `key` names the function in messages."""
    if not isinstance(result, Mapping):
        result = {"loss": result}
    loss = result.get("loss")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = outline(loss if "loss" in result else result)
        hint = ' "features" need `batch_loss` in the config.' if "features" in result else ""
        raise InputError(
            f'`{key}` must return the mean loss as one tensor value, or {{"loss": ...}}; got {shown}.{hint}'
        )
    scalars = {str(name): _scalar(v, name, key) for name, v in result.items() if name not in ("loss", "sums")}
    sums = result.get("sums", {})
    if not isinstance(sums, Mapping):
        raise InputError(f'`{key}`: "sums" must map names to tensors; got {outline(sums)}.')
    return LossOutput(
        loss.reshape(()) if loss.ndim else loss,
        scalars.pop("weight", samples),
        scalars,
        {str(name): torch.as_tensor(value).detach() for name, value in sums.items()},
    )


def _scalar(value: Any, name: str, key: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    raise InputError(
        f'`{key}`: "{name}" must be one number to log; got {outline(value)}. Larger tensors go under "sums".'
    )

"""The built-in losses. Each returns its mean, and what that is a mean over."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpt.data.batches import IGNORE, outline
from mpt.errors import InputError

ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "bce": F.binary_cross_entropy_with_logits,
}


def cross_entropy(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
    if output.ndim > 1 and class_count(output) == 1:
        raise InputError("cross_entropy over one class is always 0. Set loss: bce, or loss: mse.")
    if target.is_floating_point() and target.shape == output.shape and output.ndim > 1:
        if output.ndim == 3:
            output, target = output.flatten(0, 1), target.flatten(0, 1)
        return F.cross_entropy(output, target), target.numel() / output.shape[1]
    if not are_classes(output, target):
        raise InputError(
            f"cross_entropy cannot compare the model's output, {outline(output)}, with the target, "
            f"{outline(target)}. It needs a whole number for each row of scores. "
            "For quantities, set loss: mse."
        )
    output, target = _rows(output, target)
    counted = (target != IGNORE).sum()
    try:
        if output.dtype == torch.float16:
            total = F.cross_entropy(output, target, reduction="none").sum(dtype=torch.float32)
        else:
            total = F.cross_entropy(output, target, reduction="sum")
    except IndexError:
        wrong = target[(target != IGNORE) & ((target < 0) | (target >= output.shape[1]))]
        raise label_out_of_range(int(wrong[0]), output.shape[1]) from None
    return total / counted.clamp(min=1), counted


def elementwise(name: str, output: Tensor, target: Tensor) -> Tensor:
    if output.squeeze().shape != target.squeeze().shape:
        raise InputError(
            f"{name} needs an output and a target of one shape, not {outline(output)} and {outline(target)}."
        )
    return ELEMENTWISE[name](output, target.reshape(output.shape).to(output.dtype))


def are_classes(output: Any, target: Any) -> bool:
    """Whether `target` holds one class index for each set of scores in `output`."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return False
    if output.ndim < 2 or target.is_floating_point():
        return False
    places = [size for axis, size in enumerate(output.shape) if axis != _class_axis(output)]
    return [size for size in places if size != 1] == list(target.squeeze().shape)


def class_count(output: Tensor) -> int:
    return output.shape[_class_axis(output)]


def count_correct(output: Tensor, target: Tensor) -> Tensor:
    """How many predictions were right, and how many counted. Void targets, such as 255, do not."""
    output, target = _rows(output, target)
    return torch.stack(
        [(output.argmax(1) == target).sum(), ((target >= 0) & (target < output.shape[1])).sum()]
    )


def count_correct_binary(output: Tensor, target: Tensor) -> Tensor:
    right = (output > 0) == (target.reshape(output.shape) > 0.5)
    return torch.stack([right.sum(), torch.full((), right.numel(), device=right.device)])


def label_out_of_range(label: int, classes: int) -> InputError:
    return InputError(
        f"the data has the label {label}, but the model scores {classes} classes, 0 to {classes - 1}. "
        "Number the labels from 0, or give the model more outputs."
    )


def _class_axis(output: Tensor) -> int:
    return 2 if output.ndim == 3 else 1


def _rows(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both as torch wants them, with the classes second."""
    if output.ndim == 3:
        output = output.flatten(0, 1)
    return output, target.reshape(len(output), *output.shape[2:]).long()

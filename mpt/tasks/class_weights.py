"""A `loss` that is a target. torch's own take class weights as lists, and say what their mean is over."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import InputError
from mpt.precision.emulation import widen

LIST_ARGUMENTS = ("weight", "pos_weight")
# These divide by the summed weights of the targets, which differs from one micro-batch to the next.
WEIGHTED_MEANS = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}


def build_loss(function: Callable[..., Any]) -> Callable[..., Any]:
    """The loss that a target and its bound `args` stand for. A class is built, and its instance is used."""
    base: Any = function
    args: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        base, args = function.func, function.keywords
    if _is_torchs(base):
        args = args | {
            name: _as_weights(name, args[name]) for name in LIST_ARGUMENTS if args.get(name) is not None
        }
        base = WEIGHTED_MEANS.get(base, base)
    try:
        loss = base(**args) if isinstance(base, type) else functools.partial(base, **args) if args else base
    except TypeError as error:
        raise InputError(f"loss.args: {error}") from None
    weighted = any(isinstance(args.get(name), Tensor) for name in LIST_ARGUMENTS)
    return TorchLoss(loss) if weighted or _is_weighted_mean(loss) else loss


class TorchLoss:
    """Keeps a loss's weights on the output's device, and says what the loss is a mean over."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss

    def __call__(self, output: Any, target: Tensor) -> Any:
        scores = widen(getattr(output, "logits", output))
        loss = self._on(scores)
        return self._weighted_mean(loss, scores, target) if _is_weighted_mean(loss) else loss(scores, target)

    def _on(self, scores: Tensor) -> Any:
        if isinstance(self._loss, nn.Module):
            return self._loss.to(scores.device, scores.dtype)
        args = self._loss.keywords
        return functools.partial(
            self._loss, **{n: args[n].to(scores) for n in LIST_ARGUMENTS if args.get(n) is not None}
        )

    def _weighted_mean(self, loss: Any, scores: Tensor, target: Tensor) -> Any:
        weights = loss.weight
        if weights is not None and scores.ndim == 2 and len(weights) != scores.shape[1]:
            raise InputError(
                f"loss.args.weight has {len(weights)} numbers, but the model scores {scores.shape[1]} "
                "classes. Give one for each class, in the order of the classes."
            )
        if target.is_floating_point():  # probabilities, whose mean is over samples whatever the weights
            return loss(scores, target)
        # From the sum, since the mean is NaN in a micro-batch where nothing counts.
        summed = copy.copy(loss)
        summed.reduction = "sum"
        loss_sum, counted = summed(scores, target), target != loss.ignore_index
        total = (
            counted.sum() if weights is None else (weights[target.where(counted, 0).long()] * counted).sum()
        )
        return {"loss": loss_sum / total.where(total > 0, 1), "weight": total}


def _is_torchs(loss: Any) -> bool:
    """Whether torch's code takes the arguments. Anyone else's gets them as they were written."""
    taker = inspect.getattr_static(loss, "__init__") if isinstance(loss, type) else loss
    return getattr(taker, "__module__", "") in (nn.NLLLoss.__module__, F.__name__)


def _is_weighted_mean(loss: Any) -> bool:
    forward = getattr(type(loss), "forward", None)
    return forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward) and loss.reduction == "mean"


def _as_weights(name: str, given: Any) -> Tensor:
    try:
        weights = torch.tensor(given, dtype=torch.float32)
    except (TypeError, ValueError):
        weights = torch.empty(0)
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
        raise InputError(
            f"loss.args.{name} must be a list of numbers, none negative and not all 0: {given!r}"
        )
    return weights

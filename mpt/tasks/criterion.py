"""The config's `loss`, applied to a model's output and its target."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpt.config import Config, Target
from mpt.config.targets import load_target
from mpt.data.batches import map_tensors, outline
from mpt.devices.kinds import KINDS
from mpt.errors import InputError
from mpt.precision.emulation import widen
from mpt.tasks import losses
from mpt.tasks.class_weights import build_loss
from mpt.tasks.output import LossOutput, read_output

ACCURACY = "mpt.accuracy"  # among the sums: (right, counted)


class Criterion:
    def __init__(self, config: Config, default: str = "cross_entropy") -> None:
        own = build_loss(load_target(config.loss, "loss")) if isinstance(config.loss, Target) else None
        self.loss: Any = (config.loss or default) if own is None else own  # a name, or a function
        self.in_fp32 = "loss" in config.precision.fp32_ops

    def __call__(self, output: Any, target: Any, samples: int, score: bool, classes: int = 0) -> LossOutput:
        """With `score`, the accuracy is counted too. `classes` is how many the data has, if known."""
        device = _autocasting()
        if self.in_fp32:
            output = map_tensors(widen, output)
        with torch.autocast(device, enabled=False) if self.in_fp32 and device else contextlib.nullcontext():
            result = self._measure(output, target, samples, classes)
        if score and self.loss == "bce":
            result.sums[ACCURACY] = losses.count_correct_binary(_scores(output), target)
        elif (
            score and self.loss not in ("mse", "l1") and losses.are_classes(scores := _logits(output), target)
        ):
            result.sums[ACCURACY] = losses.count_correct(scores, target)
        return result

    def _measure(self, output: Any, target: Any, samples: int, classes: int) -> LossOutput:
        if callable(self.loss):
            return read_output(self.loss(output, target), samples, "loss")
        output = _scores(output)
        if not isinstance(target, Tensor):
            raise InputError(f"{self.loss} needs a tensor as the target, but it is {outline(target)}.")
        if self.loss != "cross_entropy":
            return LossOutput(losses.elementwise(self.loss, output, target), samples)
        # On a GPU, a label out of range would otherwise show as an assertion inside a kernel.
        if output.ndim > 1 and classes > losses.class_count(output):
            raise losses.label_out_of_range(classes - 1, losses.class_count(output))
        return LossOutput(*losses.cross_entropy(output, target))


def _logits(output: Any) -> Any:
    return getattr(output, "logits", output)


def _scores(output: Any) -> Tensor:
    if not isinstance(scores := _logits(output), Tensor):
        raise InputError(
            f"a built-in loss needs one tensor from the model, not {outline(output)}. Set `loss` or `step`."
        )
    return scores


def _autocasting() -> str | None:
    return next((device for device in KINDS if torch.is_autocast_enabled(device)), None)


def load_function(target: Target | None, key: str) -> Callable[..., Any] | None:
    if target is None:
        return None
    function = load_target(target, key)
    # A class such as torch.nn:CrossEntropyLoss is built from its args, and the instance is the function.
    return function() if isinstance(getattr(function, "func", function), type) else function

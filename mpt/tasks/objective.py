"""What is minimised and what is reported: the config's loss, step, eval_step and metrics."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.config import Config, Target
from mpt.config.targets import load_target
from mpt.data.batches import IGNORE, map_tensors, outline
from mpt.data.build import Data
from mpt.errors import InputError
from mpt.models.build import BuiltModel
from mpt.precision.emulation import widen
from mpt.tasks import losses
from mpt.tasks.output import LossOutput, read_output

ACCURACY = "mpt.accuracy"  # among the sums: (right, counted)

Predict = Callable[[nn.Module, Any], tuple[Any, Any]]  # the model's output for a batch, and its target


def build_objective(config: Config, built: BuiltModel, data: Data) -> "Objective":
    task = built.origin.get("task", data.task)
    predict = _predict_pair
    if config.model.hf is not None:
        predict = _predict_next_tokens if task == "causal-lm" else _predict_class
    loss = _load(config.loss, "loss") if isinstance(config.loss, Target) else config.loss or "cross_entropy"
    classes = len(data.class_names) if data.class_names else None
    return Objective(config, LossStep(predict, loss, "loss" in config.precision.fp32_ops, classes), task)


class Objective:
    def __init__(self, config: Config, loss_step: "LossStep", task: str) -> None:
        self._loss_step = loss_step
        self._step = _load(config.step, "step")
        self._eval_step = _load(config.eval_step, "eval_step") or self._step
        self._eval_key = "eval_step" if config.eval_step else "step"
        self._metrics = _load(config.metrics, "metrics")
        self._perplexity = task == "causal-lm" and not self._eval_step and loss_step.loss == "cross_entropy"

    def train(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        if self._step is None:
            return self._loss_step(model, batch, samples, score=False)
        return read_output(self._step(model, batch), samples, "step")

    def evaluate(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        if self._eval_step is None:
            return self._loss_step(model, batch, samples, score=True)
        return read_output(self._eval_step(model, batch), samples, self._eval_key)

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        found, sums = dict(means), dict(sums)
        if ACCURACY in sums:
            right, counted = sums.pop(ACCURACY).tolist()
            found.setdefault("accuracy", right / counted if counted else math.nan)
        if self._perplexity:
            found["perplexity"] = math.inf if means["loss"] > 700 else math.exp(means["loss"])
        if self._metrics is not None:
            found |= _read_metrics(self._metrics(sums))
        return {name if name.startswith("val_") else f"val_{name}": value for name, value in found.items()}


class LossStep:
    """The step of a config that gives a `loss`, or nothing."""

    def __init__(self, predict: Predict, loss: Any, in_fp32: bool, classes: int | None) -> None:
        self.predict = predict
        self.loss = loss  # a built-in one's name, or the user's function
        self.in_fp32 = in_fp32
        self.classes = classes

    def __call__(self, model: nn.Module, batch: Any, samples: int, score: bool) -> LossOutput:
        output, target = self.predict(model, batch)
        device = _autocasting()
        if self.in_fp32:
            output = map_tensors(widen, output)
        with torch.autocast(device, enabled=False) if self.in_fp32 and device else contextlib.nullcontext():
            result = self._measure(output, target, samples)
        if score and self.loss == "bce":
            result.sums[ACCURACY] = losses.count_correct_binary(_scores(output), target)
        elif (
            score and self.loss not in ("mse", "l1") and losses.are_classes(scores := _logits(output), target)
        ):
            result.sums[ACCURACY] = losses.count_correct(scores, target)
        return result

    def _measure(self, output: Any, target: Any, samples: int) -> LossOutput:
        if callable(self.loss):
            return read_output(self.loss(output, target), samples, "loss")
        output = _scores(output)
        if not isinstance(target, Tensor):
            raise InputError(f"{self.loss} needs a tensor as the target, but it is {outline(target)}.")
        if self.loss != "cross_entropy":
            return LossOutput(losses.elementwise(self.loss, output, target), samples)
        # On a GPU, a label out of range would otherwise show as an assertion inside a kernel.
        if self.classes and output.ndim > 1 and self.classes > losses.class_count(output):
            raise losses.label_out_of_range(self.classes - 1, losses.class_count(output))
        return LossOutput(*losses.cross_entropy(output, target))


def _predict_pair(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    inputs, target = losses.input_and_target(batch)
    return model(inputs), target


def _predict_next_tokens(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, labels = _named(batch)
    if labels is None:
        mask = inputs.get("attention_mask")
        labels = inputs["input_ids"] if mask is None else inputs["input_ids"].masked_fill(mask == 0, IGNORE)
    # Shifting the labels, not the logits, spares a copy of the largest tensor of the pass.
    return model(**inputs, use_cache=False).logits, F.pad(labels[:, 1:], (0, 1), value=IGNORE)


def _predict_class(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, labels = _named(batch)
    if labels is None:
        raise InputError(f"a classifier needs `labels` in each batch, but a batch is {outline(batch)}.")
    return model(**inputs).logits, labels


def _named(batch: Any) -> tuple[dict[str, Tensor], Tensor | None]:
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        raise InputError(
            f"model.hf needs batches with input_ids, but a batch is {outline(batch)}. Or set `step`."
        )
    inputs = dict(batch)
    return inputs, inputs.pop("labels", None)


def _logits(output: Any) -> Any:
    return getattr(output, "logits", output)


def _scores(output: Any) -> Tensor:
    if not isinstance(scores := _logits(output), Tensor):
        raise InputError(
            f"a built-in loss needs one tensor from the model, not {outline(output)}. Set `loss` or `step`."
        )
    return scores


def _autocasting() -> str | None:
    return next((device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)), None)


def _load(target: Target | None, key: str) -> Callable[..., Any] | None:
    if target is None:
        return None
    function = load_target(target, key)
    # A class such as torch.nn:CrossEntropyLoss is built from its args, and the instance is the function.
    return function() if isinstance(getattr(function, "func", function), type) else function


def _read_metrics(result: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"`metrics` must return {{name: number}}, not {outline(result)}.") from None

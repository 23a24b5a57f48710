"""What is minimised and reported: the task's loss and metrics, or the config's own in their place."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mpt.config import Config
from mpt.data.batches import count_samples, outline
from mpt.devices.local import is_out_of_memory
from mpt.errors import InputError
from mpt.tasks.criterion import ACCURACY, load_function
from mpt.tasks.features import Features, read_features
from mpt.tasks.output import LossOutput, read_output
from mpt.tasks.task import Task

T = TypeVar("T")


class Objective:
    def __init__(self, config: Config, task: Task) -> None:
        self.task = task
        self._step = load_function(config.step, "step")
        self._eval_step = load_function(config.eval_step, "eval_step") or self._step
        self._eval_key = "eval_step" if config.eval_step else "step"
        self._metrics = load_function(config.metrics, "metrics")
        self._batch_loss = load_function(config.batch_loss, "batch_loss")
        self._own_collate = bool(config.data.collate or config.data.val_collate)
        self._loss_in_fp32 = "loss" in config.precision.fp32_ops and not config.precision.cast_model
        self._gradients = GradientsOnDemand()
        self.batch_size = task.batch_size
        self.whole_batch = task.whole_batch or self._batch_loss is not None  # see `features` and `batch_loss`
        if self._batch_loss and config.model.hf and not (self._step or task.whole_batch):
            raise InputError('with model.hf, `batch_loss` needs a `step` that returns {"features": ...}.')

    @property
    def functions(self) -> dict[str, object]:
        """The user's code that a training pass runs beside the model, by its key. It may hold state."""
        named = {"step": self._step, "loss": self.task.criterion.loss, "batch_loss": self._batch_loss}
        return {key: function for key, function in named.items() if callable(function)}

    def train(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        """One pass's loss. With `whole_batch` it is over these samples alone, which suits only trials."""
        if batch is None:
            return LossOutput(torch.zeros(()), 0)
        if self.whole_batch:
            return self.trial_loss(model, self._features(model, batch, samples, self._step, "step"))
        if self.task.has_own_terms:
            return self.task.model_loss(model, batch, self.count(batch, samples))
        if self._step is None:
            return self.task.loss(model, batch, self.count(batch, samples), score=False)
        return read_output(self._step(model, batch), self.count(batch, samples), "step")

    def features(self, model: nn.Module, batch: Any, samples: int) -> Features | None:
        """One pass's rows for `batch_loss`, or None if a collate function has left out every sample."""
        return None if batch is None else self._features(model, batch, samples, self._step, "step")

    def batch_loss(self, model: nn.Module, features: Sequence[Tensor]) -> LossOutput:
        """Where it runs in fp32, workers of unlike precision get the same loss."""
        kind = features[0].device.type
        with torch.autocast(kind, enabled=False) if self._loss_in_fp32 else contextlib.nullcontext():
            if self._batch_loss is None:
                return self.task.batch_loss(model, *features)
            return read_output(self._batch_loss(model, *features), len(features[0]), "batch_loss")

    def evaluate(self, model: nn.Module, batch: Any, samples: int) -> LossOutput | Features:
        """One validation pass. Features get their loss when all passes are done."""
        if batch is None:
            return LossOutput(torch.zeros(()), 0)
        return self._gradients.call(lambda: self._evaluate(model, batch, samples))

    def _evaluate(self, model: nn.Module, batch: Any, samples: int) -> LossOutput | Features:
        if self._eval_step is None and self.whole_batch:
            return self._features(model, batch, samples, None, self._eval_key)
        if self._eval_step is None:
            return self.task.loss(model, batch, self.count(batch, samples), score=True)
        result = self._eval_step(model, batch)
        if self.whole_batch and isinstance(result, Mapping) and "features" in result:
            return read_features(result, samples, self._eval_key)
        return read_output(result, self.count(batch, samples), self._eval_key)

    def _features(
        self, model: nn.Module, batch: Any, samples: int, step: Callable[..., Any] | None, key: str
    ) -> Features:
        if step is not None:
            return read_features(step(model, batch), samples, key)
        own = self.task.features if self.task.whole_batch else self.task.forward
        return read_features({"features": own(model, batch)}, samples, "model")

    def trial_loss(self, model: nn.Module, features: Features) -> LossOutput:
        """The `batch_loss` of these rows, which may be fewer than a batch has."""
        tensors = features.tensors
        try:
            output = self.batch_loss(model, tensors)
        except Exception as error:
            if is_out_of_memory(error) or not 0 < len(tensors[0]) < self.batch_size:
                raise
            # It may need a whole batch, as for its hardest few negatives.
            repeated = torch.arange(self.batch_size) % len(tensors[0])
            output = self.batch_loss(model, [each[repeated] for each in tensors])
        output.scalars |= features.logged.scalars
        return output

    def count(self, batch: Any, samples: int) -> int:
        """How many of the samples are in the batch, since a user's collate function may leave some out."""
        return count_samples(batch, samples) if self._own_collate else samples

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        """The `val_*` metrics, from the means and sums of `evaluate` over a whole data set."""
        found = dict(means)
        if ACCURACY in sums:
            right, counted = sums[ACCURACY].tolist()
            found.setdefault("accuracy", right / counted if counted else math.nan)
        if self._eval_step is None or self.task.whole_batch:
            found |= self.task.metrics(means, sums)
        if self._metrics is not None:
            own = {name: value for name, value in sums.items() if not name.startswith("mpt.")}
            found |= _read_metrics(self._metrics(own))
        return {name if name.startswith("val_") else f"val_{name}": value for name, value in found.items()}


class GradientsOnDemand:
    """Calls users' code without gradients, until it shows that it needs them, as a PINN's step does."""

    def __init__(self) -> None:
        self._needed = False

    def call(self, function: Callable[[], T]) -> T:
        if not self._needed:
            try:
                return function()
            except RuntimeError as error:
                if not re.search("requires?[ _](a )?grad", str(error)):
                    raise
            self._needed = True
        with torch.enable_grad():
            return function()


def _read_metrics(result: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"`metrics` must return {{name: number}}, not {outline(result)}.") from None

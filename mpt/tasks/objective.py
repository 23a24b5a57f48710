"""What is minimised and reported: the task's loss and metrics, or the config's own in their place."""

import math
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpt.config import Config
from mpt.data.batches import outline
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.tasks.criterion import ACCURACY, load_function
from mpt.tasks.output import LossOutput, read_output
from mpt.tasks.task import Task


class Objective:
    def __init__(self, config: Config, task: Task) -> None:
        self._task = task
        self._step = load_function(config.step, "step")
        self._eval_step = load_function(config.eval_step, "eval_step") or self._step
        self._eval_key = "eval_step" if config.eval_step else "step"
        self._metrics = load_function(config.metrics, "metrics")

    def prepare(self, model: nn.Module) -> list[Note]:
        """Call it once the model is on its device, before the first pass."""
        return self._task.prepare(model)

    @property
    def optimizations(self) -> list[str]:
        """The names of what the fast path does for this model."""
        return self._task.fast_path.names if self._task.fast_path else []

    def sample_costs(self, source: Source, indices: np.ndarray, shared_prefixes: bool) -> np.ndarray:
        return self._task.sample_costs(source, indices, shared_prefixes)

    def train(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        if self._step is None:
            return self._task.loss(model, batch, samples, score=False)
        return read_output(self._step(model, batch), samples, "step")

    def evaluate(self, model: nn.Module, batch: Any, samples: int) -> LossOutput:
        if self._eval_step is None:
            return self._task.loss(model, batch, samples, score=True)
        return read_output(self._eval_step(model, batch), samples, self._eval_key)

    def metrics(self, means: dict[str, float], sums: dict[str, Tensor]) -> dict[str, float]:
        """The `val_*` metrics, from the means and sums of `evaluate` over a whole data set."""
        found = dict(means)
        if ACCURACY in sums:
            right, counted = sums[ACCURACY].tolist()
            found.setdefault("accuracy", right / counted if counted else math.nan)
        if self._eval_step is None:
            found |= self._task.metrics(means, sums)
        if self._metrics is not None:
            own = {name: value for name, value in sums.items() if not name.startswith("mpt.")}
            found |= _read_metrics(self._metrics(own))
        return {name if name.startswith("val_") else f"val_{name}": value for name, value in found.items()}


def _read_metrics(result: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"`metrics` must return {{name: number}}, not {outline(result)}.") from None

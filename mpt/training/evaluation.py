"""Measuring a model on a data source, over all workers and with each sample once."""

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.distributed.group import Group
from mpt.engine.micro_batch import seed_generators
from mpt.precision.mode import Precision
from mpt.tasks.objective import Objective
from mpt.tasks.output import LossOutput
from mpt.worker.context import Phase, WorkerContext

VALIDATION = -1  # in place of a step, in the seed


@dataclass
class MetricSums:
    """Sums over batches in float64, which stay on the device until the end."""

    weighted: dict[str, Any] = field(default_factory=dict)  # each mean times its weight
    weights: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, Any] = field(default_factory=dict)

    def add(self, output: LossOutput, device: torch.device) -> None:
        weight = _wide(output.weight, device)
        means = {name: _wide(mean, device) for name, mean in {**output.scalars, "loss": output.loss}.items()}
        weighted = {name: torch.where(weight > 0, m * weight, 0.0).reshape(()) for name, m in means.items()}
        sums = {n: v.detach().double() if v.is_floating_point() else v.long() for n, v in output.sums.items()}
        self.merge(MetricSums(weighted, dict.fromkeys(means, weight), sums))

    def merge(self, other: "MetricSums") -> None:
        for total, more in zip(vars(self).values(), vars(other).values(), strict=True):
            for name, value in more.items():
                total[name] = total.get(name, 0) + value

    def cpu(self) -> "MetricSums":
        return MetricSums(*({name: v.cpu() for name, v in part.items()} for part in vars(self).values()))

    def metrics(self, objective: Objective) -> dict[str, float]:
        means = {name: float(value / self.weights[name]) for name, value in self.weighted.items()}
        return objective.metrics({"loss": math.nan, **means}, self.sums)


@dataclass(frozen=True)
class Evaluator:
    """Needs no training data, gradient buffers or optimizer."""

    objective: Objective
    precision: Precision
    seed: int
    group: Group
    context: WorkerContext

    def evaluate(
        self,
        evaluating: AbstractContextManager[nn.Module],
        source: Source,
        batch_size: int,
        most_batches: int | None = None,
        most_tokens: int | None = None,
    ) -> dict[str, float] | None:
        """The `val_*` metrics, the same on every worker, or None if one of them was asked to stop.

        `evaluating` gives the model in eval mode. No collective runs inside it.
        """
        batches = source.one_pass(batch_size, self.group.rank, self.group.size, most_tokens)
        with evaluating as model:
            own = self._sum(model, itertools.islice(batches, most_batches))
            self.context.beat(Phase.WAITING)
        gathered = self.group.gather(own)
        self.context.beat(Phase.WORKING)
        total = MetricSums()
        for sums in gathered:
            if sums is None:
                return None
            total.merge(sums)
        return total.metrics(self.objective)

    def _sum(self, model: nn.Module, batches: Iterator[tuple[Any, int]]) -> MetricSums | None:
        device, sums = self.precision.device, MetricSums()
        for number, (batch, samples) in enumerate(batches):
            self.context.beat(Phase.WORKING)
            if self.context.stop_signal:
                return None
            seed_generators(device, self.seed, VALIDATION, self.group.rank, number)
            with self.precision.forward():
                output = self.objective.evaluate(model, to_device(batch, device), samples)
            sums.add(output, device)
        return sums.cpu()


def _wide(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)

"""Measuring a model on a data source, over all workers and with each sample once."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.devices.errors import OutOfMemory
from mpt.devices.local import is_out_of_memory
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.micro_batch import seed_generators
from mpt.precision.mode import Precision
from mpt.runs.events import Note
from mpt.tasks.features import FEATURES, Features, join_rows
from mpt.tasks.objective import Objective
from mpt.tasks.output import LossOutput
from mpt.worker.context import Phase, WorkerContext

VALIDATION = -1  # in place of a step, in the seed

Evaluating = Callable[[], AbstractContextManager[nn.Module]]
"""Yields the model in eval mode. All workers enter it, and no collective runs inside."""


@dataclass
class MetricSums:
    """Sums over batches in float64, which stay on the device until the end."""

    weighted: dict[str, Any] = field(default_factory=dict)  # each mean times its weight
    weights: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, Any] = field(default_factory=dict)
    features: list[tuple[np.ndarray, Sequence[Tensor]]] = field(default_factory=list)  # by their samples

    def add(self, output: LossOutput | Features, indices: np.ndarray, device: torch.device) -> None:
        """Add the pass over the samples with these indices."""
        if isinstance(output, Features):
            self.features.append((indices, [each.cpu() for each in output.detached()]))
            self._add_means(output.logged, output.logged.scalars, device)
        else:
            self._add_means(output, {**output.scalars, "loss": output.loss}, device)

    def add_batch_losses(
        self, objective: Objective, model: nn.Module, device: torch.device, seed: int
    ) -> None:
        """Score all features, in the data's order and in batches of training's size, whatever the passes."""
        features, self.features = join_rows(self.features), []
        self.sums |= {f"{FEATURES}.{number}": rows for number, rows in enumerate(features)}
        seed_generators(device, seed, VALIDATION)
        for batch in zip(*(rows.split(objective.batch_size) for rows in features), strict=True):
            output = objective.batch_loss(model, [rows.to(device, copy=True) for rows in batch])
            self._add_means(output, {**output.scalars, "loss": output.loss}, torch.device("cpu"))

    def merge(self, other: "MetricSums") -> None:
        for total, more in zip(self._tables(), other._tables(), strict=True):
            for name, value in more.items():
                total[name] = total.get(name, 0) + value
        self.features += other.features

    def cpu(self) -> "MetricSums":
        weighted, weights, sums = ({name: v.cpu() for name, v in part.items()} for part in self._tables())
        return MetricSums(weighted, weights, sums, self.features)

    def metrics(self, objective: Objective) -> dict[str, float]:
        means = {name: float(value / self.weights[name]) for name, value in self.weighted.items()}
        return objective.metrics({"loss": math.nan, **means}, self.sums)

    def _tables(self) -> tuple[dict[str, Any], ...]:
        return self.weighted, self.weights, self.sums

    def _add_means(self, output: LossOutput, means: dict[str, Any], device: torch.device) -> None:
        weight = _wide(output.weight, device)
        weighted = {
            n: torch.where(weight > 0, _wide(m, device) * weight, 0.0).reshape(()) for n, m in means.items()
        }
        sums = {
            n: _wide(v, device) if v.is_floating_point() else v.to(device).long()
            for n, v in output.sums.items()
        }
        self.merge(MetricSums(weighted, dict.fromkeys(means, weight), sums))


@dataclass(frozen=True)
class _TooLarge:
    """A pass that ran out of memory."""

    samples: int
    message: str


@dataclass
class Evaluator:
    """All workers call it alike. Where one runs out of memory, all start again with smaller passes."""

    objective: Objective
    precision: Precision
    seed: int
    group: Group
    context: WorkerContext
    events: EventQueue
    _most_samples: float = math.inf

    def evaluate(
        self,
        evaluating: Evaluating,
        source: Source,
        batch_size: int,
        most_batches: int | None = None,
        most_tokens: int | None = None,
    ) -> dict[str, float] | None:
        """The `val_*` metrics, the same on every worker, or None if one of them was asked to stop."""
        while True:
            batch_size = int(min(batch_size, self._most_samples))
            with evaluating() as model:
                own = self._sum(model, source, batch_size, most_batches, most_tokens)
                self.context.beat(Phase.WAITING)
            gathered = self.group.gather(own)
            self.context.beat(Phase.WORKING)
            if None in gathered:
                return None
            if not (failed := [each for each in gathered if isinstance(each, _TooLarge)]):
                break
            self._shrink(min(failed, key=lambda each: each.samples))
        total = MetricSums()
        for sums in gathered:
            assert isinstance(sums, MetricSums)
            total.merge(sums)
        if total.features:
            with evaluating() as model, self.precision.forward(), forbidding_collectives():
                total.add_batch_losses(self.objective, model, self.precision.device, self.seed)
        return total.metrics(self.objective)

    def _sum(
        self,
        model: nn.Module,
        source: Source,
        batch_size: int,
        most_batches: int | None,
        most_tokens: int | None,
    ) -> MetricSums | _TooLarge | None:
        device, rank, sums = self.precision.device, self.group.rank, MetricSums()
        batches = source.one_pass(batch_size, rank, self.group.size, most_tokens)
        places = source.places_in_pass(batch_size, rank, self.group.size)
        for number, (batch, samples) in enumerate(itertools.islice(batches, most_batches)):
            self.context.beat(Phase.WORKING)
            if self.context.stop_signal:
                return None
            seed_generators(device, self.seed, VALIDATION, rank, number)
            try:
                with self.precision.forward(), forbidding_collectives():
                    output = self.objective.evaluate(model, to_device(batch, device), samples)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return _TooLarge(samples, str(error).partition("\n")[0])
            sums.add(output, np.fromiter(places, np.int64, samples), device)
            del output  # and its graph, if the step needed one
        return sums.cpu()

    def _shrink(self, failed: _TooLarge) -> None:
        if failed.samples == 1:
            raise OutOfMemory(
                f"in validation, even on one sample: {failed.message}\nResume with shorter validation "
                "samples, or with precision.fp32_validation=false."
            )
        self._most_samples = failed.samples // 2
        message = (
            f"Validation ran out of memory on {failed.samples} samples in one pass, and now takes "
            f"{self._most_samples} at a time."
        )
        fix = f"train.eval_batch_size={self._most_samples}"
        self.events.announce(Note(severity="warning", code="validation-memory", message=message, fix=fix))


def _wide(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)

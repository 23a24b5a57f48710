"""Measuring a model on a data source, over all workers and with each sample once."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.devices.errors import OutOfMemory
from mpt.devices.local import device_for, is_out_of_memory
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.micro_batch import seed_generators
from mpt.errors import InputError
from mpt.precision.mode import Precision
from mpt.runs.events import Note
from mpt.tasks.features import FEATURES, Features, join_rows
from mpt.tasks.objective import Objective
from mpt.tasks.output import ROWS, LossOutput
from mpt.worker.context import Phase, WorkerContext

VALIDATION = -1  # in place of a step, in the seed
TIMED_BATCHES = 4  # for each worker, before the rest of a first validation is dealt by speed
WORTHWHILE_SECONDS = 1.0  # what dealing by speed must save; else the deal, and so every bit, stays the same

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
                joins = name.startswith(ROWS) and name in total
                total[name] = torch.cat([total[name], value]) if joins else total.get(name, 0) + value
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


class Batch(NamedTuple):
    """One pass of a validation. Its random draws follow from `rank` and `number`, whoever runs it."""

    part: int  # the position of its source in `Source.by_part`
    rank: int
    number: int
    indices: np.ndarray | None  # None: all of this rank's part of a stream


def cut_batches(
    source: Source, batch_size: int, ranks: int, most_tokens: int | None, most_batches: int | None = None
) -> list[Batch]:
    """Return batches that hold every sample once, the longest first. None mixes two named sources."""
    if source.size is None:
        return [Batch(0, rank, 0, None) for rank in range(ranks)]
    batches = [
        Batch(part, rank, number, start + indices)
        for part, (_, start, samples) in enumerate(source.by_part())
        for rank in range(ranks)
        for number, indices in enumerate(
            itertools.islice(samples.indices_in_pass(batch_size, rank, ranks, most_tokens), most_batches)
        )
    ]
    return sorted(batches, key=lambda batch: batch.number)


def deal_batches(costs: Sequence[float], evenly: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """Return each batch's worker: the one that would finish it first, if that beats the deal `evenly`."""
    work, owners = np.zeros(len(speeds)), []
    for cost in costs:
        owners.append(int(np.argmin((work + cost) / speeds)))
        work[owners[-1]] += cost
    even = (np.bincount(evenly, costs, len(speeds)) / speeds).max()
    return owners if (work / speeds).max() < min(0.9 * even, even - WORTHWHILE_SECONDS) else list(evenly)


def metrics_by_part(
    source: Source, parts: Sequence[MetricSums], metrics: Callable[[MetricSums], dict[str, float]]
) -> dict[str, float]:
    """Return the metrics of all parts together, and those of each named one as `val_NAME_*`."""
    total, named = MetricSums(), dict[str, float]()
    for (name, _, _), sums in zip(source.by_part(), parts, strict=True):
        total.merge(sums)
        if name is not None:
            named |= {f"val_{name}_{key.removeprefix('val_')}": value for key, value in metrics(sums).items()}
    found = metrics(total)  # last, since a classifier keeps the confusion matrix of its latest call
    if clashes := found.keys() & named.keys():
        raise InputError(f"data.val: a source's name gives {min(clashes)} two meanings. Choose another name.")
    return found | named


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
    _speeds: list[float] | None = None  # of each worker, in tokens or samples a second

    def evaluate(
        self,
        evaluating: Evaluating,
        source: Source,
        batch_size: int,
        most_batches: int | None = None,
        most_tokens: int | None = None,
    ) -> dict[str, float] | None:
        """The `val_*` metrics, the same on every worker, or None if one of them was asked to stop."""

        def metrics(sums: MetricSums) -> dict[str, float]:
            if sums.features:
                with evaluating() as model, self.precision.forward(), forbidding_collectives():
                    sums.add_batch_losses(self.objective, model, self.precision.device, self.seed)
            return sums.metrics(self.objective)

        while True:
            batch_size = int(min(batch_size, self._most_samples))
            batches = cut_batches(source, batch_size, self.group.size, most_tokens, most_batches)
            found = self._sum_all(evaluating, source, batches, batch_size, most_batches)
            if not isinstance(found, _TooLarge):
                return None if found is None else metrics_by_part(source, found, metrics)
            self._shrink(found)

    def _sum_all(
        self, evaluating: Evaluating, source: Source, batches: list[Batch], batch_size: int, most: int | None
    ) -> list[MetricSums] | _TooLarge | None:
        """Return each part's sums over all workers. If their speeds are unknown, a few batches tell them."""
        timed, totals = TIMED_BATCHES * self.group.size, [MetricSums() for _ in source.by_part()]
        times_first = self._speeds is None and self.group.size > 1 and len(batches) > 4 * timed
        for some in (batches[:timed], batches[timed:]) if times_first else (batches,):
            costs, owners = [_cost(source, batch) for batch in some], [batch.rank for batch in some]
            if self._speeds is not None and most is None:
                owners = deal_batches(costs, owners, self._speeds)
            own = [batch for batch, owner in zip(some, owners, strict=True) if owner == self.group.rank]
            with evaluating() as model:
                started = time.perf_counter()
                sums = self._sum(model, source, own, batch_size, most)
                seconds = time.perf_counter() - started
                self.context.beat(Phase.WAITING)
            gathered = self.group.gather((sums, seconds))
            self.context.beat(Phase.WORKING)
            if any(sums is None for sums, _ in gathered):
                return None
            if failed := [sums for sums, _ in gathered if isinstance(sums, _TooLarge)]:
                return min(failed, key=lambda each: each.samples)
            for parts, _ in gathered:
                assert isinstance(parts, list)
                for total, part in zip(totals, parts, strict=True):
                    total.merge(part)
            work = np.bincount(owners, costs, self.group.size)
            if most is None and work.all():
                self._speeds = (work / [seconds for _, seconds in gathered]).tolist()
        return totals

    def _sum(
        self, model: nn.Module, source: Source, batches: list[Batch], batch_size: int, most: int | None
    ) -> list[MetricSums] | _TooLarge | None:
        device, parts = self.precision.device, [MetricSums() for _ in source.by_part()]
        for batch in batches:
            for number, samples, indices in itertools.islice(
                passes_of(batch, source, batch_size, self.group.size), most
            ):
                self.context.beat(Phase.WORKING)
                if self.context.stop_signal:
                    return None
                seed_generators(device, self.seed, VALIDATION, batch.rank, number)
                try:
                    with self.precision.forward(), forbidding_collectives():
                        output = self.objective.evaluate(model, to_device(samples, device), len(indices))
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    return _TooLarge(len(indices), str(error).partition("\n")[0])
                parts[batch.part].add(output, indices, device)
                del output  # and its graph, if the step needed one
        return [sums.cpu() for sums in parts]

    def _shrink(self, failed: _TooLarge) -> None:
        if failed.samples == 1:
            raise OutOfMemory(
                f"in validation, even on one sample: {failed.message}\nResume with shorter validation "
                "samples, or with precision.fp32_validation=false."
            )
        device_for(self.precision.device).recover_memory()
        self._most_samples = failed.samples // 2
        message = (
            f"Validation ran out of memory on {failed.samples} samples in one pass, and now takes "
            f"{self._most_samples} at a time."
        )
        fix = f"train.eval_batch_size={self._most_samples}"
        self.events.announce(Note(severity="warning", code="validation-memory", message=message, fix=fix))


def passes_of(
    batch: Batch, source: Source, batch_size: int, ranks: int
) -> Iterator[tuple[int, Any, np.ndarray]]:
    """Yield the number, the samples and their indices, of a batch or of each pass in a stream's part."""
    if batch.indices is not None:
        yield batch.number, source.fetch(batch.indices, 0), batch.indices
        return
    places = source.places_in_pass(batch_size, batch.rank, ranks)
    for number, (samples, count) in enumerate(source.one_pass(batch_size, batch.rank, ranks)):
        yield number, samples, np.fromiter(places, np.int64, count)


def _cost(source: Source, batch: Batch) -> float:
    if batch.indices is None:
        return 0.0
    return float(len(batch.indices) if source.lengths is None else source.lengths[batch.indices].sum())


def _wide(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)

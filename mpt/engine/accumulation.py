"""Gradient accumulation: the forward and backward passes of this worker's micro-batches."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mpt.devices.local import device_for, is_out_of_memory
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.micro_batch import MicroBatch
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.rounds import LocalBatch
from mpt.engine.state.base import ModelState
from mpt.precision.mode import Precision
from mpt.precision.replay import ReplayablePass
from mpt.tasks.output import LossOutput


@dataclass
class GradientAccumulator:
    """Leaves in `state` the sum of each micro-batch's gradient times its weight, such as its tokens.

    What is back-propagated is always a mean times the loss scale, so fp16 sees the same sizes
    whatever the weights are.
    """

    state: ModelState
    loader: MicroBatchLoader
    precision: Precision
    clock: Clock
    events: EventQueue

    def run(self, batches: Sequence[LocalBatch], stats: StepStats, scale: float) -> Sequence[ReplayablePass]:
        """Returns the micro-batches, for replays. If memory runs out, it asks in `stats` for a retry."""
        micro_batches = self.loader.cut(batches, self.state.agree_on_passes)
        began = time.perf_counter()
        self._accumulate(micro_batches, stats, scale)
        self.loader.learn(batches, time.perf_counter() - began)
        if stats.row[Column.RETRY]:
            device_for(self.precision.device).recover_memory()
        stats.row[Column.LOADED] = self.loader.loaded
        self.loader.drop_unread()
        if self.loader.stage_next():  # while the GPU is still in the backward pass
            self.clock.lap(Column.DATA)
        self.clock.count(Column.UNITS, sum(batch.units for batch in batches))
        self.clock.count(Column.BATCHES, len(batches))
        return micro_batches

    def _accumulate(self, micro_batches: list[MicroBatch], stats: StepStats, scale: float) -> None:
        for current in micro_batches:
            with self._retrying(current, stats):
                self._pass(current, self._load(current), stats, scale, last=current is micro_batches[-1])
                self.clock.work(Column.COMPUTE)
            if stats.row[Column.RETRY]:
                return

    @contextlib.contextmanager
    def _retrying(self, current: MicroBatch | None, stats: StepStats) -> Iterator[None]:
        """If memory runs out inside, make passes smaller than `current`, and ask to take the step again."""
        try:
            yield
        except RuntimeError as error:
            if current is None or not is_out_of_memory(error):
                raise
            self.events.send(self.loader.shrink(current.indices, error))
            stats.row[Column.RETRY] = 1

    def _load(self, micro_batch: MicroBatch) -> Any:
        data = self.loader.load(micro_batch)
        self.clock.lap(Column.DATA)
        return data

    def _pass(self, current: MicroBatch, data: Any, stats: StepStats, scale: float, last: bool) -> None:
        if data is None:  # a collate function has left out every sample
            return
        # A step may call backward() itself, as adversarial training does. Only its loss is trained on.
        with self.state.no_accumulation(), self.precision.forward():
            output = current.run(data)
        weight = output.weight
        if isinstance(weight, Tensor) and not weight.is_cpu:
            weight = weight.detach().float()
        else:
            # A pass that counts for nothing still gives its weights a gradient of 0, which momentum acts on.
            weight = float(weight) or torch.zeros((), device=self.precision.device)
        self._log(output, weight, stats)
        if output.loss.requires_grad:
            with self.state.accumulating(weight, scale, last), self.precision.backward():
                (output.loss if scale == 1 else output.loss.float() * scale).backward()
        else:
            self.state.skip_backward(output.loss)

    def _log(self, output: LossOutput, weight: Tensor | float, stats: StepStats) -> None:
        stats.add(Column.WEIGHT, weight)
        stats.add(Column.LOSS, _weighted(output.loss, weight))
        self._log_scalars(output.scalars, weight, stats)

    def _log_scalars(
        self, scalars: Mapping[str, Tensor | float], weight: Tensor | float, stats: StepStats
    ) -> None:
        self.events.register_scalars(scalars)
        for name, value in scalars.items():
            if (column := self.events.scalars.get(name)) is not None:
                stats.add(column, _weighted(value, weight))
                stats.add(column + 1, weight)


def _weighted(mean: Tensor | float, weight: Tensor | float) -> Tensor | float:
    """At weight 0 the mean is discarded, even if NaN."""
    if isinstance(mean, Tensor):
        mean = mean.item() if mean.is_cpu else mean.detach().float()
    return torch.where(weight > 0, mean * weight, 0.0) if isinstance(weight, Tensor) else mean * weight

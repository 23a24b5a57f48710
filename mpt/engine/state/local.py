"""The state of a worker that steps on its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mpt.checkpoint.tensors import Tensors
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, sum_of_squares
from mpt.distributed.step_stats import USED, Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.state.base import NamedTensors
from mpt.optim.base import Optimizer, Update
from mpt.optim.ema import MovingAverage
from mpt.precision.master import MasterWeights


class Trainables(NamedTuple):
    """The master weights that a worker updates, with their optimizer and their moving average."""

    masters: MasterWeights
    optimizer: Optimizer
    ema: MovingAverage | None


class LocalState:
    """Holds all weights and optimizer state. Gradients stay where autograd put them, which saves a copy."""

    transport = "none"
    divides_update = False
    evaluates_in_fp32 = True
    forwards_together = False
    passes_are_shared = False

    def __init__(self, group: Group, trainables: Trainables, buffers: LiveBuffers, clock: Clock) -> None:
        self._group, self._buffers, self._clock = group, buffers, clock
        masters, optimizer, _ = self._masters, self._optimizer, self._ema = trainables
        self._layout, self._weights = masters.storage.layout, masters.storage.weights
        self.parameter_count, self.base_lr, self.unit = len(self._layout.names), optimizer.base_lr, 1.0
        self._passes = 0

    def begin_step(self, shares: Sequence[int]) -> None:
        self.unit, self._passes = sum(shares), 0
        self._buffers.save()
        self._masters.zero_grad()

    def agree_on_passes(self, own: int) -> int:
        return own

    @contextlib.contextmanager
    def accumulating(self, weight: Tensor | float, scale: float, last: bool) -> Iterator[None]:
        self._expect(weight, scale, last)
        self._passes += 1
        yield
        self._masters.collect()

    def skip_backward(self, loss: Tensor) -> None:
        pass

    def no_accumulation(self) -> contextlib.AbstractContextManager[None]:
        return self._masters.paused()

    replaying = no_accumulation

    def reduce(self, stats: StepStats) -> Reduced:
        squares = sum_of_squares([each for each in self._describe_gradients(stats) if each is not None])
        if self._weights.is_cpu:
            reduced = Reduced(stats.row[None], float(squares))
        else:
            row = self._weights.new_empty(len(stats.row) + 1)
            stats.write(row[:-1])
            row[-1].copy_(squares, non_blocking=True)
            values = row.cpu().double().numpy()
            reduced = Reduced(values[None, :-1], float(values[-1]))
        self._clock.work(Column.OPTIMIZER)
        self._clock.resolve()
        return reduced

    def apply(self, update: Update, limit: float | None) -> None:
        gradients = self._masters.gradients()
        if limit is not None:
            for gradient in gradients:
                if gradient is not None:
                    gradient.clamp_(-limit, limit)
        self._optimizer.step(update, gradients)
        self._clock.work(Column.OPTIMIZER)
        self._masters.refresh()

    def discard_step(self) -> None:
        self._buffers.roll_back()

    def update_ema(self, updates: int) -> None:
        if self._ema:
            self._ema.update(updates)

    def weights_changed(self) -> None:
        """Bring the model up to date, after its flat fp32 weights were written from outside."""
        self._masters.refresh()

    def realign(self) -> None:
        self._group.broadcast_tensor(self._weights)
        self._masters.refresh()

    def realign_ema(self) -> None:
        if self._ema:
            self._group.broadcast_tensor(self._ema.average)

    @contextlib.contextmanager
    def evaluating(self, ema: bool) -> Iterator[None]:
        self._buffers.save()
        try:
            with self._masters.swapped(self._flat(ema)):
                yield
        finally:
            self._buffers.roll_back()

    def trainable_weights(self, ema: bool) -> Tensors:
        return self._layout.named_views(self._flat(ema))

    def optimizer_state(self) -> tuple[dict[str, Any], Tensors]:
        state = self._optimizer.state_dict()
        return state.values, state.tensors

    def load_optimizer_state(self, values: dict[str, Any], tensors: NamedTensors) -> None:
        self._optimizer.load_state_dict(values, tensors)

    def ema_updates(self) -> int | None:
        return self._ema.updates if self._ema else None

    def load_ema(self, updates: int, weights: NamedTensors) -> None:
        if self._ema:
            self._ema.load(updates, self._layout, weights)

    def close(self) -> None:
        self._masters.close()

    def _expect(self, weight: Tensor | float, scale: float, last: bool) -> None:
        if last and not self._passes and not isinstance(weight, Tensor):
            self.unit = weight  # the only pass is its own unit, so its gradient needs no scaled copy
        self._masters.expect(weight / (self.unit * scale), adopt=last)

    def _describe_gradients(self, stats: StepStats) -> list[Tensor | None]:
        """Note which parameters got a gradient, and the largest value of any. Returns the gradients."""
        gradients = self._masters.gradients()
        stats.row[USED:] = [gradient is not None for gradient in gradients]
        if (peak := self._masters.take_peak()) is not None:
            stats.add(Column.PEAK, peak)
        return gradients

    def _flat(self, ema: bool) -> Tensor:
        return self._ema.average if ema and self._ema else self._weights

"""The state of a pipeline stage, which holds and updates the weights of its own part of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mpt.checkpoint.tensors import Tensors
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, Reducer, sum_of_squares
from mpt.distributed.stage_link import StageLink, sum_among
from mpt.distributed.step_stats import USED, Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.state.base import NamedTensors
from mpt.engine.state.local import LocalState, Trainables
from mpt.optim.base import Update, merge_values


class StageState(LocalState):
    """A weight that several stages hold, such as a tied embedding, gets the sum of their gradients on each.

    `holders` has the ranks that hold each trainable weight, and `buffer_owners` the rank whose passes update
    each live buffer. `reducer` carries only the statistics.
    """

    divides_update = True
    passes_are_shared = True

    def __init__(
        self,
        group: Group,
        trainables: Trainables,
        buffers: LiveBuffers,
        clock: Clock,
        model: nn.Module,
        holders: Mapping[str, Sequence[int]],
        buffer_owners: Mapping[str, int],
        reducer: Reducer,
        links: Sequence[StageLink],
    ) -> None:
        super().__init__(group, trainables, buffers, clock)
        self._model, self._holders, self._buffer_owners = model, holders, buffer_owners
        self._reducer, self._links, self.transport = reducer, links, "gloo"
        self.parameter_count, places = len(holders), {name: place for place, name in enumerate(holders)}
        self._places = [places[name] for name in self._layout.names]

    def begin_step(self, shares: Sequence[int]) -> None:
        super().begin_step(shares[:1])

    def reduce(self, stats: StepStats) -> Reduced:
        masters = dict[str, Tensor](self._masters.named_parameters())
        for place, master in zip(self._places, masters.values(), strict=True):
            stats.row[USED + place] = master.grad is not None
        self._clock.work(Column.OPTIMIZER)
        with self._clock.syncing():
            for name, master in self._shared(masters):
                master.grad = torch.zeros_like(master) if master.grad is None else master.grad
                sum_among(self._group, self._holders[name], master.grad)
        owned = (each.grad for name, each in masters.items() if self._holders[name][0] == self._group.rank)
        stats.add(Column.SQUARES, sum_of_squares([each for each in owned if each is not None]))
        if (peak := self._masters.take_peak()) is not None:
            stats.add(Column.PEAK, peak)
        self._clock.work(Column.OPTIMIZER)
        with self._clock.syncing():
            table = self._reducer.reduce(stats).table
        self._clock.resolve()
        return Reduced(table, float(table[:, Column.SQUARES].sum()))

    def apply(self, update: Update, limit: float | None) -> None:
        if self._places:
            super().apply(replace(update, used=update.used[self._places]), limit)

    def realign(self) -> None:
        """Give each copy of a weight its first holder's values, and each live buffer its owner's."""
        for name, master in self._shared(self._layout.named_views(self._weights)):
            if self._holders[name][0] != self._group.rank:
                master.zero_()
            sum_among(self._group, self._holders[name], master)
        self._masters.refresh()
        for name, owner in self._buffer_owners.items():
            self._group.broadcast_tensor(self._model.get_buffer(name), owner)

    def load_weights(self, weights: NamedTensors) -> None:
        """Take this stage's part of a checkpoint's fp32 weights."""
        masters = self._layout.named_views(self._weights)
        for name, saved in weights:
            if name in masters:
                masters[name].copy_(saved)
        self._masters.refresh()

    def trainable_weights(self, ema: bool) -> Tensors:
        return self._group.collect(self._layout.named_views(self._flat(ema)))

    def optimizer_state(self) -> tuple[dict[str, Any], Tensors]:
        state = self._optimizer.state_dict()
        return merge_values(self._group.gather(state.values)), self._group.collect(state.tensors)

    def close(self) -> None:
        super().close()
        self._reducer.close()
        for link in self._links:
            link.close()

    def _shared(self, own: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        """Return those of this stage's tensors that others hold too, in an order that all stages share."""
        return [(name, own[name]) for name, ranks in self._holders.items() if len(ranks) > 1 and name in own]

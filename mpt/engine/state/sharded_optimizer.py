"""`sharding: optimizer`: each tensor's master weight, gradient and optimizer state have one owner.

This is ZeRO-2 (Rajbhandari et al., 2020), with parts of any size, down to nothing. Gradients go to their
owners during the backward pass, and the owners send the new weights back. Workers with no room to add up
whole gradients over a step's passes send them after every pass, which is slower.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpt.checkpoint.tensors import Tensors
from mpt.config import Config
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, Reducer
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.state.base import NamedTensors
from mpt.engine.state.offload import update_threads, using_threads
from mpt.engine.state.owned_weights import OwnedWeights
from mpt.engine.state.owner_buckets import OwnerGradients
from mpt.engine.state.sharded import ShardedState
from mpt.optim.base import Update, merge_values
from mpt.optim.build import build_optimizer
from mpt.optim.ema import MovingAverage
from mpt.optim.groups import ParameterGroup
from mpt.precision.mode import Precision


class ShardedOptimizerState(ShardedState):
    """Every worker computes with the whole model. After each update, the owners broadcast their weights."""

    def __init__(
        self,
        config: Config,
        weights: OwnedWeights,
        groups: Sequence[ParameterGroup],
        precision: Precision,
        keeps_gradients: bool,
        handle: Any,
        group: Group,
        reducer: Reducer,
        buffers: LiveBuffers,
        clock: Clock,
    ) -> None:
        """With `keeps_gradients`, a step's passes are added up here and sent once, and not after each."""
        super().__init__(group, reducer, buffers, clock)
        self._weights, self._layout, self._masters = weights, weights.layout, weights.masters
        self._keeps_gradients, self.evaluates_in_fp32 = keeps_gradients, weights.all_fp32
        places = {name: place for place, name in enumerate(weights.parameters)}
        self.parameter_count, self._owned = len(places), [places[name] for name in self._layout.names]
        self._flat_gradients = torch.zeros_like(self._masters)
        self._gradients = OwnerGradients(
            weights.parameters, weights.buckets, self._flat_gradients, weights.staging, group, handle, clock
        )
        if precision.name == "fp16" and config.precision.scaler.strategy == "auto":
            self._gradients.watch_peak()
        self._optimizer = build_optimizer(config, groups, self._layout, self._masters)
        self._threads = update_threads(config, weights.staging is not None)
        self.base_lr = self._optimizer.base_lr
        self._averages = (
            [MovingAverage(self._masters, config.ema.decay, config.ema.every)] if config.ema else []
        )

    def begin_step(self, shares: Sequence[int]) -> None:
        super().begin_step(shares)
        self._gradients.zero_grad()

    def agree_on_passes(self, own: int) -> int:
        if not self._keeps_gradients:
            return super().agree_on_passes(own)
        self._passes_owed = 1  # only the last pass sends its gradients
        return own

    @contextlib.contextmanager
    def accumulating(self, weight: Tensor | float, scale: float, last: bool) -> Iterator[None]:
        sends = last or not self._keeps_gradients
        self._gradients.expect(weight / (self.unit * scale), sends)
        yield
        self._gradients.collect()
        if sends:
            self._send_gradients()

    def skip_backward(self, loss: Tensor) -> None:
        """`reduce` sends zeros for the passes that had no gradient."""

    def no_accumulation(self) -> contextlib.AbstractContextManager[None]:
        return self._gradients.paused()

    replaying = no_accumulation

    def reduce(self, stats: StepStats) -> Reduced:
        while self._passes_owed:
            self._send_gradients()
        stats.row[Column.RETRY] += self._gradients.needs_retry
        return self._exchange(
            stats, [self._flat_gradients], self._gradients.used, self._gradients.take_peak()
        )

    def apply(self, update: Update, limit: float | None) -> None:
        if limit is not None:
            self._flat_gradients.clamp_(-limit, limit)
        if self._owned:
            with using_threads(self._threads):
                self._optimizer.step_flat(
                    replace(update, used=update.used[self._owned]), self._flat_gradients
                )
        self._clock.work(Column.OPTIMIZER)
        with self._clock.syncing():
            self._weights.broadcast()
        self._buffers.write(self._reducer.buffers, self._loaded)

    def trainable_weights(self, ema: bool) -> Tensors:
        return self._group.collect(
            self._layout.named_views(self._averages[0].average if ema else self._masters)
        )

    def optimizer_state(self) -> tuple[dict[str, Any], Tensors]:
        state = self._optimizer.state_dict()
        return merge_values(self._group.gather(state.values)), self._group.collect(state.tensors)

    def load_optimizer_state(self, values: dict[str, Any], tensors: NamedTensors) -> None:
        self._optimizer.load_state_dict(values, tensors)

    def load_ema(self, updates: int, weights: NamedTensors) -> None:
        for average in self._averages:
            average.load(updates, self._layout, weights)

    def close(self) -> None:
        self._gradients.close()
        self._reducer.close()

    def _send_gradients(self) -> None:
        self._gradients.send_rest()
        self._passes_owed -= 1

    def _running_alone(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _swap_in_average(self) -> None:
        super()._swap_in_average()
        self._weights.broadcast()

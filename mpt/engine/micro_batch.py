"""A micro-batch: the samples of one forward pass, which is seeded so that it can be replayed."""

import contextlib
import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.devices.local import device_for
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.object_state import restored
from mpt.tasks.features import Features
from mpt.tasks.objective import LossOutput, Objective


def seed_generators(device: torch.device, *key: int, rnn_dropout: bool = False) -> None:
    """Seed torch, Python and numpy from the key alone, so that no random state needs saving."""
    seed = 0
    for part in key:
        seed = (seed + part + 1) * 0x9E3779B97F4A7C15 % 2**64
        seed ^= seed >> 29
    seed >>= 32
    torch.default_generator.manual_seed(seed)
    device_for(device).seed(seed, rnn_dropout)
    random.seed(seed)
    np.random.seed(seed)


@dataclass(frozen=True)
class ForwardContext:
    """What a forward pass needs, apart from its samples."""

    model: nn.Module
    objective: Objective
    source: Source
    device: torch.device
    seed: int
    rank: int

    @contextlib.contextmanager
    def code_preserved(self) -> Iterator[None]:
        """Put back the state of the user's functions and of the data set, after any passes inside."""
        with restored(self.objective.functions, apart_from=self.model), self.source.preserved(self.model):
            yield


class MicroBatch:
    def __init__(
        self,
        context: ForwardContext,
        step: int,
        epoch: int,
        number: int,
        indices: np.ndarray,
        batch: Any = None,
    ) -> None:
        self.indices = indices
        self._context, self.step, self._epoch, self._number = context, step, epoch, number
        self._batch = batch

    def fetch(self) -> Any:
        return to_device(self._context.source.fetch(self.indices, self._epoch), self._context.device)

    def run(self, batch: Any) -> LossOutput:
        with self._running(batch) as context:
            return context.objective.train(context.model, batch, len(self.indices))

    def features(self, batch: Any) -> Features | None:
        """In place of `run`, for a loss over the whole batch. Its second round must repeat every draw."""
        with self._running(batch, rnn_dropout=True) as context:
            return context.objective.features(context.model, batch, len(self.indices))

    @contextlib.contextmanager
    def _running(self, batch: Any, rnn_dropout: bool = False) -> Iterator[ForwardContext]:
        context = self._context
        if context.source.size is None and self._batch is None:
            self._batch = batch  # a stream cannot go back for it
        key = context.seed, self.step, context.rank, self._number
        seed_generators(context.device, *key, rnn_dropout=rnn_dropout)
        with forbidding_collectives():
            yield context

    def loaded(self) -> "MicroBatch":
        if self._batch is None:
            self._batch = self.fetch()
        return self

    @property
    def batch(self) -> Any:
        """Fetched again when a replay asks, so that clean steps hold on to nothing."""
        return self.loaded()._batch

    def replay(self) -> LossOutput:
        """On a copy, since a step may change its batch in place."""
        return self.run(copy.deepcopy(self.batch))

    def forward(self) -> Tensor:
        output = self.replay()
        # Training discards a loss of weight 0, even a NaN, so it must not be diagnosed either.
        return output.loss if output.weight else output.loss.new_zeros(())

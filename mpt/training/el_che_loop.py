"""El Che for a training loop of the user's own, under torchrun."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mpt.balance import BatchSplitter
from mpt.config.distributed import ElCheConfig
from mpt.data.loading.order import SampleOrder
from mpt.distributed.averaging import Averager
from mpt.distributed.buffers import LiveBuffers, running_statistics
from mpt.distributed.collective_reducer import CollectiveReducer
from mpt.distributed.group import Group
from mpt.distributed.reducer import BufferSizes
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.clock import clock_for
from mpt.precision.flat import FlatLayout
from mpt.training.samplers import WindowSampler
from mpt.training.window_rule import WindowRule

_WIDTH = Column.WORK + 1


class ElCheLoop:
    """Deals batches to each worker by its speed, and averages the weights after every window.

    Use it in place of DistributedDataParallel and DistributedSampler, after `init_process_group`
    and once the model is on its device with fp32 weights. `options` are the config's `el_che` keys,
    less `average` and `overlap`. Every worker starts from rank 0's weights.
    """

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        if unsupported := {"average", "overlap"} & set(options):
            raise ValueError(f"{', '.join(sorted(unsupported))}: only `mpt train` offers this")
        config = ElCheConfig(**{"local_batch": "whole", **options, "overlap": False})
        self.step = 0  # batches that all workers together have done before the current one: for a schedule
        self._seed, self._group = seed, Group()
        if self._group.size == 1:
            return
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if any(p.dtype != torch.float32 for p in parameters.values()):
            raise ValueError("ElCheLoop needs fp32 weights; use autocast for half precision")
        layout, device = FlatLayout(parameters), next(iter(parameters.values())).device
        weights = torch.zeros(layout.size, dtype=torch.float32, device=device)
        self._views = list(zip(parameters.values(), layout.views(weights), strict=True))
        self._move_to_flat_buffer()
        for tensor in model.state_dict().values():
            staged = tensor.contiguous()
            torch.distributed.broadcast(staged, src=0)
            tensor.copy_(staged)
        buffers = LiveBuffers(model, running_statistics(model), device)
        reducer = CollectiveReducer(self._group, BufferSizes(layout.size, buffers.size, _WIDTH), device)
        self._averager = Averager(reducer, weights, buffers)
        self._least = 2 if buffers.size else 1
        self._rule = WindowRule(config, self._group.size, can_hide=False)
        self._splitter = BatchSplitter(self._group.size, minimum=self._least, speed_hint=self._rule.hint)
        self._clock = clock_for(device)

    def batches(self, size: int, batch_size: int, epoch: int, *, shuffle: bool = True) -> Iterator[list[int]]:
        """This worker's sample indices for each of its steps in one epoch over `size` samples.

        Every worker must run it to the end, where all hold the same weights.
        """
        alone = self._group.size == 1
        least = 1 if alone else self._least
        order = SampleOrder(
            size, batch_size, seed=self._seed, shuffle=shuffle, drop_last=False, minimum=least
        )
        start, stop = (number * (order.steps_per_epoch or 0) for number in (epoch, epoch + 1))
        if alone:
            for self.step in range(start, stop):
                yield order.batch(self.step).tolist()
            return
        group, clock = self._group, self._clock
        busy = slice(Column.COMPUTE, Column.COMPUTE + 1)
        sampler = WindowSampler(order, self._splitter, group.rank, group.size, busy, None, None, self._rule)
        clock.restart()
        while start < stop:
            window, stats = sampler.deal(start, stop), StepStats(_WIDTH)
            for batch in window.batches:
                self.step = batch.step
                yield batch.indices.tolist()
                stats.row[[Column.UNITS, Column.WORK, Column.BATCHES]] += batch.units, batch.units, 1
            clock.lap(Column.COMPUTE)
            clock.resolve()
            clock.report(stats)
            stats.row[Column.DRIFT] = self._averager.drift
            self._move_to_flat_buffer()
            sampler.report(self._averager.average(stats))
            clock.lap(Column.SYNC)
            start = window.stop

    def _move_to_flat_buffer(self) -> None:
        """Put the weights in the flat buffer, again if they moved, as `flatten_parameters()` moves them."""
        for parameter, view in self._views:
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

"""This worker's part of a step: its micro-batches, forward and backward, into the fp32 gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mpt.data.prefetch import Prefetcher
from mpt.devices.local import is_out_of_memory
from mpt.distributed.link import Link
from mpt.distributed.post import Post
from mpt.training.clock import Clock
from mpt.training.columns import USED, Column
from mpt.training.footprint import halved
from mpt.training.mail import Mail
from mpt.training.passes import Pass, cut_passes
from mpt.training.replica import Replica
from mpt.training.rounds import Task
from mpt.worker.context import Phase, WorkerContext


class Accumulator:
    """Leaves the sum of each pass's gradient × its weight ÷ `unit`, unscaled.

    What is back-propagated is always a mean times the loss scale, so fp16 sees the same sizes
    whatever the weights are. A lone worker's only pass is its own unit, so its gradient needs no copy.
    """

    def __init__(
        self, replica: Replica, feed: Prefetcher, link: Link, clock: Clock, mail: Mail, life: WorkerContext
    ) -> None:
        self.passes: list[Pass] = []  # of the last step
        self.unit = 1.0  # of the last step
        self._replica, self._feed, self._link, self._clock, self._mail = replica, feed, link, clock, mail
        self._life = life
        self._unread = 0
        self._views = replica.masters.storage.layout.views(link.payload)

    def queue(self, task: Task) -> None:
        task.queued = cut_passes(task.indices, self._replica.micro_batch_size, self._replica.min_batch_size)
        for indices in task.queued:
            self._feed.push(indices, task.epoch)

    def run(self, tasks: Sequence[Task], post: Post, scale: float, unit: float, loose: bool) -> None:
        """With `loose`, gradients may stay outside the flat buffer. Out of memory, it asks for a retry."""
        masters = self._replica.masters
        masters.zero_grad()
        self.passes, self.unit = [], unit
        self._unread = sum(len(task.queued) for task in tasks)
        try:
            for current, batch, last in self._batches(tasks):
                self._clock.lap(Column.DATA)
                self._pass(current, batch, post, scale, loose, last)
                self._clock.work(Column.COMPUTE)
                self._life.beat(Phase.WORKING)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._shrink(error)
            post.row[Column.RETRY] = 1
        for _ in range(self._unread):
            self._feed.pop()
        for task in tasks:
            task.queued = []
            self._clock.count(Column.UNITS, task.units)
        self._clock.count(Column.BATCHES, len(tasks))
        used = [gradient is not None for gradient in masters.gradients()]
        post.row[USED:] = used
        if (peak := masters.take_peak()) is not None:
            post.add(Column.PEAK, peak)
        post.row[Column.RETRY] += self._link.spoiled()
        if not loose and not all(used):
            torch._foreach_zero_([view for view, seen in zip(self._views, used, strict=True) if not seen])

    def _batches(self, tasks: Sequence[Task]) -> Iterator[tuple[Pass, Any, bool]]:
        replica = self._replica
        for task in tasks:
            queued = task.queued
            cuts = cut_passes(task.indices, replica.micro_batch_size, replica.min_batch_size)
            if len(cuts) != len(queued):  # a retry, or queued before the micro-batch size shrank
                for _ in queued:
                    self._pop()
                queued = []
            for number, indices in enumerate(cuts):
                current = Pass(replica.forward, task.step, task.epoch, number, indices)
                self.passes.append(current)
                last = task is tasks[-1] and number == len(cuts) - 1
                yield current, self._pop() if queued else current.fetch(), last

    def _pop(self) -> Any:
        self._unread -= 1
        return self._feed.pop()

    def _pass(self, current: Pass, batch: Any, post: Post, scale: float, loose: bool, last: bool) -> None:
        precision = self._replica.precision
        # A step may call backward() itself, as adversarial training does. Only its loss is trained on.
        with self._replica.masters.paused(), precision.forward():
            output = current.run(batch)
        weight = output.weight
        if not isinstance(weight, Tensor) or weight.is_cpu:
            weight = float(weight)
            if weight == 0:
                return
        else:
            weight = weight.detach().float()
        post.add(Column.WEIGHT, weight)
        post.add(Column.LOSS, _weighted(output.loss, weight))
        self._mail.meet_scalars(output.scalars)
        for name, value in output.scalars.items():
            if (column := self._mail.scalars.get(name)) is not None:
                post.add(column, _weighted(value, weight))
                post.add(column + 1, weight)
        if not output.loss.requires_grad:
            return
        if loose and last and len(self.passes) == 1:
            self.unit = float(weight)
        arrived = self._link.arrived if last and not loose else None
        self._replica.masters.expect(weight / (self.unit * scale), adopt=loose, on_fold=arrived)
        with precision.backward():
            (output.loss if scale == 1 else output.loss.float() * scale).backward()
        self._replica.masters.collect()

    def _shrink(self, error: RuntimeError) -> None:
        replica = self._replica
        failed = len(self.passes[-1].indices) if self.passes else 0
        # An odd share can leave one pass over the limit, and a retry would cut it the same way.
        failed = min(failed, replica.micro_batch_size or failed)
        replica.micro_batch_size, note = halved(failed, replica.min_batch_size, replica.forward.rank, error)
        replica.module.zero_grad()
        self._mail.send(note)


def _weighted(mean: Tensor | float, weight: Tensor | float) -> Tensor | float:
    """At weight 0 the mean is discarded, even if NaN."""
    if isinstance(mean, Tensor):
        mean = mean.item() if mean.is_cpu else mean.detach().float()
    return torch.where(weight > 0, mean * weight, 0.0) if isinstance(weight, Tensor) else mean * weight

"""`sharding: pipeline`: a step's passes go through the stages in the 1F1B order of PipeDream-Flush.

A stage takes as many forward passes as there are stages after it, and from then on a backward pass after
each forward pass. torch's own `Schedule1F1B` is not used: it needs one shape for all passes and at least a
pass for each stage, and it holds buffers for all of a step's passes. `benchmarks/pipeline.py` measures that.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.devices.errors import OutOfMemory
from mpt.devices.local import is_out_of_memory
from mpt.distributed.stage_link import StageLink
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.accumulation import GradientAccumulator
from mpt.engine.micro_batch import MicroBatch, seed_generators
from mpt.engine.rounds import LocalBatch
from mpt.models.stages import Stage
from mpt.precision.replay import ReplayablePass
from mpt.tasks.output import LossOutput


@dataclass
class StagePass:
    """One micro-batch on one stage. It keeps what the stage received, so it can be replayed alone."""

    micro_batch: MicroBatch
    stage: Stage
    received: list[Tensor] = field(default_factory=list)  # on the host, for each call of the model
    entered: Tensor | None = None
    sent: Tensor | None = None
    output: LossOutput | None = None  # on the last stage
    gradient: Tensor | None = None  # of what it sent, unscaled

    @property
    def batch(self) -> Any:
        return self.micro_batch.batch

    @property
    def indices(self) -> np.ndarray:
        return self.micro_batch.indices

    def forward(self) -> Tensor:
        """Return the loss, or on an earlier stage a number that has the same gradient."""
        sent: list[Tensor] = []
        with self.stage.linked(iter(self.received).__next__, sent.append):
            return self.micro_batch.forward()
        return (sent[-1].float() * (0 if self.gradient is None else self.gradient.to(sent[-1].device))).sum()


@dataclass
class PipelineAccumulator(GradientAccumulator):
    """All stages take the same micro-batches. The last one knows each loss, and sends its weight back."""

    stage: Stage
    number: int  # of the stage
    later_stages: int
    before: StageLink | None
    after: StageLink | None
    _replayable: list[StagePass] = field(default_factory=list)

    def run(self, batches: Sequence[LocalBatch], stats: StepStats, scale: float) -> Sequence[ReplayablePass]:
        """Returns the step's first pass, and the first in which this stage made an infinity or a NaN."""
        self._replayable = []
        super().run(batches, stats, scale)
        return self._replayable

    def _accumulate(self, micro_batches: list[MicroBatch], stats: StepStats, scale: float) -> None:
        under_way: deque[StagePass] = deque()
        with _without_retry():
            for current in micro_batches:
                if (data := self._load(current)) is not None:
                    under_way.append(self._forward(current, data))
                if len(under_way) > self.later_stages:
                    self._backward(under_way.popleft(), stats, scale)
            while under_way:
                self._backward(under_way.popleft(), stats, scale)

    def _forward(self, micro_batch: MicroBatch, data: Any) -> StagePass:
        done = StagePass(micro_batch, self.stage)

        def receive() -> Tensor:
            done.received.append(tensor := self._receive(self.before)[0])
            # Up to here all stages draw alike. Their blocks must not, or they would share dropout's masks.
            seed_generators(self.precision.device, torch.initial_seed(), self.number)
            return tensor

        def send(hidden: Tensor) -> None:
            done.sent = hidden
            self._send(self.after, hidden)

        with self.stage.linked(receive, send), self.state.no_accumulation(), self.precision.forward():
            done.output = micro_batch.run(data)
        done.entered = self.stage.entered
        self.clock.work(Column.COMPUTE)
        return done

    def _backward(self, done: StagePass, stats: StepStats, scale: float) -> None:
        root, gradient, weight = done.sent, None, 0.0
        if self.stage.is_last and done.output:
            root, weight = done.output.loss, float(done.output.weight)
            self._log(done.output, self._factor(weight), stats)
            gradient = torch.full_like(root := root.float(), scale)
        elif root is not None and root.requires_grad:
            gradient, weight = self._receive(self.after)
        if root is not None and gradient is not None and root.requires_grad:
            with self.state.accumulating(self._factor(weight), scale, last=False), self.precision.backward():
                root.backward(gradient.to(root))
        back = None if done.entered is None else done.entered.grad
        if done.entered is not None and done.received[-1].requires_grad:
            self._send(self.before, back, weight)
        self.clock.work(Column.COMPUTE)
        self._keep_for_replays(done, root, gradient, back, scale)

    def _keep_for_replays(
        self, done: StagePass, root: Tensor | None, gradient: Tensor | None, back: Tensor | None, scale: float
    ) -> None:
        kept = self._replayable
        if len(kept) == 2 or root is None or not _is_finite(*done.received):
            return
        usable = gradient is not None and _is_finite(gradient)
        if not kept or not _is_finite(root) or (usable and not _is_finite(back)):
            unscaled = gradient.float() / scale if gradient is not None and usable else None
            kept.append(StagePass(done.micro_batch, self.stage, done.received, gradient=unscaled))

    def _factor(self, weight: float) -> Tensor | float:
        """Return the weight, or for 0 a tensor, which discards the pass's values even if they are NaN."""
        return weight or torch.zeros((), device=self.precision.device)

    def _send(self, link: StageLink | None, tensor: Tensor | None, weight: float = 0.0) -> None:
        assert link is not None
        self.clock.work(Column.COMPUTE)
        link.send(tensor, weight)

    def _receive(self, link: StageLink | None) -> tuple[Any, float]:
        assert link is not None
        self.clock.work(Column.COMPUTE)
        with self.clock.syncing():
            return link.receive()


def _is_finite(*tensors: Tensor | None) -> bool:
    return all(each is None or bool(each.detach().sum(dtype=torch.float32).isfinite()) for each in tensors)


@contextlib.contextmanager
def _without_retry() -> Iterator[None]:
    """The other stages wait in the middle of the step, so it cannot be taken again in smaller passes."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise OutOfMemory(str(error).partition("\n")[0]) from error
        raise

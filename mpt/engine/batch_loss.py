"""Gradients of a loss over the whole batch, whose samples are spread over workers and micro-batches.

A worker with several micro-batches takes two rounds, as GradCache does (Gao et al., 2021, "Scaling Deep
Contrastive Learning Batch Size under Memory Limited Setup").
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.data.batches import map_tensors, to_device
from mpt.data.loading.order import SampleOrder
from mpt.distributed.collective_guard import forbidding_collectives
from mpt.distributed.group import Group
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.accumulation import GradientAccumulator
from mpt.engine.micro_batch import ForwardContext, MicroBatch, seed_generators
from mpt.precision.replay import preserved
from mpt.tasks.features import Features, join_rows
from mpt.tasks.objective import GradientsOnDemand

_ALL_RANKS = -1  # in place of a rank, in the seed


@dataclass(frozen=True)
class _Rows:
    """What the other workers learn of one pass."""

    step: int
    indices: np.ndarray
    tensors: tuple[Tensor, ...]  # none, if a collate function left out every sample


@dataclass
class _Pass:
    micro_batch: MicroBatch
    leaves: tuple[Tensor, ...]  # its features without their graph
    features: Features | None = None  # with their graph, if this is the worker's only pass
    data: Any = None  # kept on the host for the second round, where a fetch might be slow or differ
    # What its backward pass starts from: the gradient of each feature, and of any of the loss's own weights.
    gradients: Sequence[Tensor | None] = ()
    of_weights: Sequence[tuple[Tensor, Tensor | None]] = ()

    def rows(self) -> _Rows:
        tensors = tuple(leaf.cpu() for leaf in self.leaves)
        return _Rows(self.micro_batch.step, self.micro_batch.indices, tensors)


@dataclass
class BatchLossAccumulator(GradientAccumulator):
    """Every worker computes the same loss on all rows, and takes its own rows' gradient through the model."""

    forward: ForwardContext
    group: Group
    order: SampleOrder
    _gradients: GradientsOnDemand = field(default_factory=GradientsOnDemand)

    def _accumulate(self, micro_batches: list[MicroBatch], stats: StepStats, scale: float) -> None:
        largest, passes = max(micro_batches, key=lambda each: len(each.indices), default=None), list[_Pass]()
        # Where forward passes are collectives, no graph can wait while the workers exchange their rows.
        apart = self.state.replaying if self.state.forwards_together else contextlib.nullcontext
        if len(micro_batches) > 1 or self.state.forwards_together:
            # The second round makes the real marks, such as BatchNorm's, and must meet the same state.
            model, others = self.forward.model, self.forward.objective.functions
            with preserved(model, self.forward.device, others), apart(), self._retrying(largest, stats):
                passes = [self._pass_without_graph(each) for each in micro_batches]
        else:
            with self._retrying(largest, stats):
                passes = [self._pass_with_graph(only) for only in micro_batches]
        with self.clock.syncing():
            gathered = self.group.gather(
                None if stats.row[Column.RETRY] else [each.rows() for each in passes]
            )
        if any(share is None for share in gathered):  # out of memory, so the step is taken again
            return
        weight = 0.0
        with apart(), self._retrying(largest, stats):
            weight = self._backward_to_features([share or [] for share in gathered], passes, stats, scale)
        passes = [each for each in passes if each.leaves]
        with self._retrying(largest, stats):
            while weight and passes:
                self._backward_to_weights(passes.pop(0), weight, stats, scale, last=not passes)

    def _pass_with_graph(self, micro_batch: MicroBatch) -> _Pass:
        features = self._features(micro_batch, self._load(micro_batch))
        self.clock.work(Column.COMPUTE)
        return _Pass(micro_batch, features.detached() if features else (), features)

    def _pass_without_graph(self, micro_batch: MicroBatch) -> _Pass:
        data, source = self._load(micro_batch), self.forward.source
        # A copy, since a step may change its batch in place.
        kept = None if source.in_memory else map_tensors(lambda t: t.to("cpu", copy=True), data)
        with torch.no_grad():
            features = self._gradients.call(lambda: self._features(micro_batch, data))
        self.clock.work(Column.COMPUTE)
        return _Pass(micro_batch, features.detached() if features else (), data=kept)

    def _features(self, micro_batch: MicroBatch, data: Any) -> Features | None:
        with self.state.no_accumulation(), self.precision.forward():
            return micro_batch.features(data)

    def _backward_to_features(
        self, gathered: Sequence[list[_Rows]], passes: list[_Pass], stats: StepStats, scale: float
    ) -> float:
        """Compute the loss, and give this worker's passes its scaled gradient. Returns its weight."""
        forward, everyone = self.forward, [rows for share in gathered for rows in share]
        tensors = [tuple(t.to(forward.device) for t in rows.tensors) for rows in everyone]
        first = sum(map(len, gathered[: self.group.rank]))
        for number, each in enumerate(passes, first):
            tensors[number] = tuple(leaf.requires_grad_(leaf.is_floating_point()) for leaf in each.leaves)
        step = everyone[0].step
        places = _places([rows.indices for rows in everyone], self.order.batch(step))
        if not (parts := [part for part in zip(places, tensors, strict=True) if part[1]]):
            return 0.0
        seed_generators(forward.device, forward.seed, step, _ALL_RANKS)
        with self.state.no_accumulation(), self.precision.forward(), forbidding_collectives():
            output = forward.objective.batch_loss(forward.model, join_rows(parts))
        self._log(output, float(output.weight) / self.group.size, stats)
        if own := [each for each in passes if each.leaves]:
            # One pass of one worker carries the gradient of the weights that the loss itself uses.
            carries = not any(rows.tensors for rows in everyone[:first])
            with self.precision.backward():
                _deal_gradients(output.loss.float() * scale, own, carries)
        self.clock.work(Column.COMPUTE)
        return float(output.weight)

    def _backward_to_weights(
        self, done: _Pass, weight: float, stats: StepStats, scale: float, last: bool
    ) -> None:
        features = done.features
        if features is None:
            data = (
                done.micro_batch.fetch() if done.data is None else to_device(done.data, self.forward.device)
            )
            self.clock.lap(Column.DATA)
            features = self._features(done.micro_batch, data)
        assert features
        self._log_scalars(features.logged.scalars, features.logged.weight, stats)
        pairs = [*zip(features.tensors, done.gradients, strict=True), *done.of_weights]
        if roots := [
            (each, gradient) for each, gradient in pairs if each.requires_grad and gradient is not None
        ]:
            with self.state.accumulating(weight, scale, last), self.precision.backward():
                torch.autograd.backward([each for each, _ in roots], [gradient for _, gradient in roots])
        else:
            self.state.skip_backward(features.tensors[0].sum())
        self.clock.work(Column.COMPUTE)


def _deal_gradients(loss: Tensor, passes: Sequence[_Pass], with_weights: bool) -> None:
    """Differentiate the loss by the passes' leaves, and by its own weights for the first pass."""
    own = {leaf for each in passes for leaf in each.leaves}
    inputs = [leaf for leaf in _leaves_of(loss) if with_weights or leaf in own]
    with _hooks_suspended(inputs):  # they run when the pass carries the gradient on
        found = (
            dict(zip(inputs, torch.autograd.grad(loss, inputs, allow_unused=True), strict=True))
            if inputs
            else {}
        )
    for each in passes:
        each.gradients = [found.pop(leaf, None) for leaf in each.leaves]
    passes[0].of_weights = list(found.items())


def _leaves_of(loss: Tensor) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        fresh = dict.fromkeys(each for each, _ in node.next_functions if each and each not in seen)
        seen.update(fresh)
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextlib.contextmanager
def _hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[None]:
    tables = [(table, dict(table)) for each in tensors if (table := each._backward_hooks)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def _places(parts: Sequence[np.ndarray], batch: np.ndarray) -> list[np.ndarray]:
    """Where each part's samples stand in the batch, which may hold a sample twice."""
    places = np.empty(len(batch), np.int64)
    places[np.argsort(np.concatenate(parts), kind="stable")] = np.argsort(batch, kind="stable")
    return np.split(places, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))

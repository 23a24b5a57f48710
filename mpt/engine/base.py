"""The engine: what the training loop, validation and checkpoints may ask of a model in training."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from mpt.checkpoint.tensors import Tensors
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.rounds import Round, RoundResult
from mpt.engine.state.base import ModelState
from mpt.engine.step import AddRequests, Stepper
from mpt.engine.weights import SavedWeights
from mpt.optim.schedule import Schedule

ScalerStats = dict[str, float]


@dataclass
class EngineState:
    """The engine's part of a checkpoint."""

    files: dict[str, Tensors]  # loading one of these tensors may be a collective
    values: dict[str, Any]  # JSON, with an entry for each rank under "workers"


@dataclass
class Engine(ABC):
    """Owns the weights, gradients and optimizer state. All workers call its methods alike.

    A subclass says when the workers sync, and `state` says where the tensors are held.
    """

    _group: Group
    _model: nn.Module
    _state: ModelState
    _stepper: Stepper
    _loader: MicroBatchLoader
    _schedule: Schedule
    _saved_weights: SavedWeights
    _events: EventQueue
    _replicas_drift: bool  # unlike devices round an update differently, and users' code may write weights

    @abstractmethod
    def train(self, dealt: Round, add_requests: AddRequests) -> list[RoundResult]:
        """Train on one round. Returns the rounds whose syncs have ended since the last call."""

    @abstractmethod
    def scaler_stats(self) -> tuple[ScalerStats | None, list[ScalerStats | None]]:
        """The run's loss scaler statistics, and each worker's where it has a scaler of its own."""

    def learning_rate(self, step: int) -> float:
        return self._state.base_lr * self._schedule(step)

    def prefetch(self, dealt: Round) -> None:
        """Start loading the data of a round that is to come."""
        for batch in dealt.batches:
            self._loader.prefetch(batch)

    def finish_syncs(self) -> list[RoundResult]:
        """Wait for any sync that is still running, and return its round."""
        return []

    def realign(self) -> None:
        """Leave the same model on every worker, for validation or a checkpoint."""
        if self._replicas_drift:
            self._state.realign()

    @contextlib.contextmanager
    def evaluating(self, *, ema: bool = False) -> Iterator[nn.Module]:
        """Yield the model in eval mode, on its fp32 weights or their moving average.

        All workers enter it. Inside, each may run the model as often as it likes, but no collective.
        """
        modes = {module: module.training for module in self._model.modules()}
        with torch.no_grad(), self._state.evaluating(ema), self._state.no_accumulation():
            self._model.eval()
            try:
                yield self._model
            finally:
                self._model.train()  # a module may undo there what it did in eval(), such as merging weights
                for module, training in modes.items():
                    module.training = training

    def weight_files(self) -> dict[str, Tensors]:
        """The `state_dict` less its frozen weights, under "model", and under "ema" if there is an average."""
        self._events.announce(
            *self._saved_weights.find_changed_frozen(), *self._saved_weights.find_unfrozen()
        )
        self._events.announce(*self._saved_weights.find_unlike_buffers(self._group))
        names = ["model"] if self._state.ema_updates() is None else ["model", "ema"]
        return {n: self._saved_weights.complete(self._state.trainable_weights(n == "ema")) for n in names}

    def state_dict(self) -> EngineState:
        files = self.weight_files()
        optimizer, tensors = self._state.optimizer_state()
        values = {
            "own_state": False,  # whether each worker has an optimizer and a scaler of its own
            "workers": self._group.gather(
                {
                    "optimizer": optimizer,
                    "micro_batch_tokens": self._loader.tokens,
                    **self._stepper.state_dict(),
                }
            ),
            "ema_updates": self._state.ema_updates(),
            "frozen_moved": sorted(self._saved_weights.changed_frozen),
        }
        return EngineState({**files, "optimizer": tensors}, values)

    def load_state_dict(self, checkpoint: CheckpointReader, reset_scale: bool) -> None:
        """Resume a checkpoint of any engine, on any workers. The model's weights are loaded already."""
        saved = checkpoint.state
        self._stepper.load_state_dict(self._load_optimizer(checkpoint), reset_scale)
        if saved["ema_updates"] is not None:
            self._state.load_ema(saved["ema_updates"], checkpoint.tensors("ema"))
        self._saved_weights.changed_frozen.update(saved["frozen_moved"])

    def close(self) -> None:
        self._state.close()
        self._loader.close()

    def _load_optimizer(self, checkpoint: CheckpointReader) -> list[dict[str, Any]]:
        """Returns the saved workers whose scalers this worker goes on from."""
        workers, source, tensors = checkpoint.state["workers"], 0, checkpoint.tensors("optimizer")
        if checkpoint.state["own_state"]:
            # The workers' moments are averaged by work. Counters are those of the one that did the most.
            samples = [row[0] for row in checkpoint.state["totals"]["workers"][: len(workers)]]
            source = samples.index(max(samples))
            blend = {optimizer_file(rank): count for rank, count in enumerate(samples) if count}
            tensors = checkpoint.tensors(optimizer_file(source), blend)
        self._state.load_optimizer_state(workers[source]["optimizer"], tensors)
        return workers


class Synchronous(Engine):
    """All workers take each step together, so that it equals one device's on all of the round's samples."""

    def train(self, dealt: Round, add_requests: AddRequests) -> list[RoundResult]:
        stepper, multiplier = self._stepper, self._schedule(dealt.start)
        done = stepper.step(dealt.stop, dealt.batches, dealt.samples, multiplier, add_requests)
        self._state.update_ema(done.applied)
        result = RoundResult(
            dealt,
            done.table,
            multiplier,
            done.grad_norm,
            updates=done.applied,
            skipped=dealt.stop - dealt.start if done.skipped else 0,
            non_finite_streak=stepper.non_finite_streak,
            scale=stepper.scaler.loss_scale if stepper.scaler else None,
        )
        return [result]

    def scaler_stats(self) -> tuple[ScalerStats | None, list[ScalerStats | None]]:
        scaler = self._stepper.scaler
        return (asdict(scaler.statistics) if scaler else None), []


def optimizer_file(rank: int) -> str:
    """The checkpoint's file for the optimizer of one worker that steps on its own."""
    return f"optimizer-rank{rank}"

"""`sharding: full`: each worker holds an equal part of every weight, gradient and optimizer state."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.checkpoint.tensors import LazyTensor, Tensors
from mpt.config import Config
from mpt.devices.errors import OutOfMemory
from mpt.devices.local import is_out_of_memory
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reduced, Reducer
from mpt.distributed.step_stats import Column, StepStats
from mpt.engine.clock import Clock
from mpt.engine.state.base import NamedTensors
from mpt.engine.state.fsdp_limits import explaining_errors
from mpt.engine.state.fsdp_model import FullyShardedModel
from mpt.engine.state.offload import update_threads, using_threads
from mpt.engine.state.sharded import ShardedState
from mpt.errors import MptError
from mpt.optim.base import Update
from mpt.optim.ema import MovingAverage
from mpt.optim.flat import FlatOptimizer
from mpt.optim.groups import ParameterGroup
from mpt.precision.flat import FlatLayout
from mpt.precision.mode import Precision


class FullyShardedState(ShardedState):
    """All workers take the same number of passes. One with too few samples fills up with passes of weight 0.

    `filler` runs such a pass's forward half, and returns its loss. `reducer` has a payload for the
    gradients of the model's single numbers, which every worker keeps.
    """

    evaluates_in_fp32 = True
    forwards_together = True

    def __init__(
        self,
        config: Config,
        model: FullyShardedModel,
        groups: Sequence[ParameterGroup],
        precision: Precision,
        filler: Callable[[], Tensor],
        group: Group,
        reducer: Reducer,
        buffers: LiveBuffers,
        clock: Clock,
    ) -> None:
        super().__init__(group, reducer, buffers, clock)
        self._model, self._precision, self._filler = model, precision, filler
        self._names = [name for each in groups for name in each.names]
        self._weights = {name: model.local_weight(name) for name in self._names}
        self._scalars = dict(
            zip((n for n in self._names if n in model.scalars), reducer.payload, strict=False)
        )
        self.parameter_count, section = len(self._names), config.optimizer
        assert section.name
        layout, weights = FlatLayout(self._weights), list(self._weights.values())
        self._optimizer = FlatOptimizer(
            section.name, section.options(), groups, layout, weights, torch.zeros_like
        )
        self._threads = update_threads(config, model.is_offloaded)
        # Only the user's own code writes to weights. Under LoRA, a run saves its adapters alone.
        self._keeps_writes = config.step is not None or config.model.target is not None
        watched = self._keeps_writes and config.model.lora is None
        self._frozen_marks = {name: self._mark(name) for name in model.frozen if watched}
        self.base_lr = self._optimizer.base_lr
        self._averages = (
            [MovingAverage(w, config.ema.decay, config.ema.every) for w in weights] if config.ema else []
        )
        self._used = np.zeros(len(self._names), dtype=bool)
        self._factor: Tensor | float | None = None  # None outside the step's own backward passes
        self._watches_peak = precision.name == "fp16" and config.precision.scaler.strategy == "auto"
        self._peaks: list[Tensor] = []
        self._hooks = []
        for index, name in enumerate(self._names):
            self._hooks.append(model.gathered[name].register_hook(partial(self._scaled, index)))
            self._hooks.append(
                model.gathered[name].register_post_accumulate_grad_hook(self._drop_if_unwanted)
            )

    def begin_step(self, shares: Sequence[int]) -> None:
        super().begin_step(shares)
        self._model.zero_grad()
        self._reducer.payload.zero_()
        self._used[:], self._peaks = False, []

    @contextlib.contextmanager
    def accumulating(self, weight: Tensor | float, scale: float, last: bool) -> Iterator[None]:
        self._factor = weight / (self.unit * scale)
        if self._keeps_writes:
            self._model.keep_writes()
        with _without_retry(), self._model.backward_pass():
            yield
        self._factor = None
        self._passes_owed -= 1
        for name, total in self._scalars.items():
            scalar = self._model.scalars[name]
            if scalar.grad is not None:
                total.add_(scalar.grad)
                scalar.grad = None

    def skip_backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise MptError(
                "Under distributed.sharding: full, every pass needs a loss that depends on the model. "
                'To leave a pass out, return its loss with "weight": 0.'
            )
        with self.accumulating(0.0, 1.0, last=False), self._precision.backward():
            loss.backward()

    @contextlib.contextmanager
    def no_accumulation(self) -> Iterator[None]:
        with _without_retry():
            self._model.gather_root()
            yield

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        return self._model.independent()

    def reduce(self, stats: StepStats) -> Reduced:
        while self._passes_owed:
            buffers = self._buffers.read().clone()
            with self.no_accumulation(), self._precision.forward():
                loss = self._filler()
            self.skip_backward(loss)
            self._buffers.write(buffers)
            self._clock.lap(Column.SYNC)
        shards = [self._model.local_gradient(name) for name in self._names if name not in self._scalars]
        peak = torch.stack(self._peaks).max() if self._peaks else None
        reduced = self._exchange(stats, shards, self._used, peak)
        scalars = float(self._reducer.payload.square().sum()) if self._scalars else 0.0
        return Reduced(reduced.table, reduced.squares + scalars)

    def apply(self, update: Update, limit: float | None) -> None:
        gradients = [
            self._scalars[name].to(weight.device)
            if name in self._scalars
            else self._model.local_gradient(name)
            for name, weight in self._weights.items()
        ]
        if limit is not None:
            for gradient in gradients:
                gradient.clamp_(-limit, limit)
        with using_threads(self._threads):
            self._optimizer.step(update, gradients)
        self._model.weights_changed()
        self._clock.work(Column.OPTIMIZER)
        self._buffers.write(self._reducer.buffers, self._loaded)

    def trainable_weights(self, ema: bool) -> Tensors:
        averages = dict(zip(self._names, (each.average for each in self._averages), strict=False))
        changed = {name: self._model.local_weight(name).float() for name in self._changed_frozen()}
        return self._whole((averages if ema else self._weights) | changed, lambda name: name)

    def optimizer_state(self) -> tuple[dict[str, Any], Tensors]:
        state = self._optimizer.state_dict()
        return state.values, self._whole(state.tensors, _parameter_of)

    def load_optimizer_state(self, values: dict[str, Any], tensors: NamedTensors) -> None:
        own = ((key, self._model.own_rows(whole)) for key, whole in tensors)
        self._optimizer.load_state_dict(values, own)

    def load_ema(self, updates: int, weights: NamedTensors) -> None:
        averages = dict(zip(self._names, self._averages, strict=False))
        for name, whole in weights if averages else ():
            if name in averages:
                averages[name].average.copy_(self._model.own_rows(whole))
                averages[name].updates = updates

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._reducer.close()

    def _changed_frozen(self) -> list[str]:
        """Return the frozen weights that the job has changed, such as a teacher's, in any worker's rows."""
        if not self._frozen_marks:
            return []
        own = [name for name, mark in self._frozen_marks.items() if mark != self._mark(name)]
        self._model.changed_frozen.update(*self._group.gather(own))
        return sorted(self._model.changed_frozen)

    def _mark(self, name: str) -> str:
        return repr(self._model.local_weight(name).sum(dtype=torch.float32).item())  # as text, for NaN

    def _scaled(self, index: int, gradient: Tensor | None) -> Tensor | None:
        """Weigh a gradient before FSDP2 sums it. At weight 0 it is discarded, even if NaN."""
        factor = self._factor
        if factor is None or gradient is None:
            return None
        if not isinstance(factor, Tensor) and factor == 0:
            return torch.zeros_like(gradient)
        self._used[index] = True
        if self._watches_peak:
            self._peaks.append(torch.linalg.vector_norm(gradient, torch.inf))
        return (
            torch.where(factor > 0, gradient * factor, 0.0)
            if isinstance(factor, Tensor)
            else gradient * factor
        )

    def _drop_if_unwanted(self, parameter: Tensor) -> None:
        """A step may call backward() itself, and only its returned loss is trained on."""
        if self._factor is None and not self._model.is_independent:
            parameter.grad = None

    def _whole(self, local: Mapping[str, Tensor], parameter_of: Callable[[str], str]) -> Tensors:
        """Tensors that are cut as the weights are, each joined on rank 0 as it is loaded."""
        parts = self._group.collect({f"{self._group.rank} {key}": t for key, t in local.items() if t.ndim})

        def join(key: str) -> Tensor:
            loaded = [parts[f"{rank} {key}"].load().cpu() for rank in range(self._group.size)]
            return torch.cat(loaded) if self._group.rank == 0 else loaded[0]

        return {
            key: LazyTensor(self._model.gathered[parameter_of(key)].shape, t.dtype, partial(join, key))
            if t.ndim
            else t
            for key, t in local.items()
        }

    def _running_alone(self) -> contextlib.AbstractContextManager[None]:
        return self._model.independent()

    def _swap_in_average(self) -> None:
        super()._swap_in_average()
        self._model.weights_changed()


@contextlib.contextmanager
def _without_retry() -> Iterator[None]:
    """The other workers wait in the middle of this pass, so it cannot be taken again in smaller pieces."""
    try:
        with explaining_errors():
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise OutOfMemory(str(error).partition("\n")[0]) from error
        raise


def _parameter_of(state_key: str) -> str:
    return state_key.rpartition(".")[0]

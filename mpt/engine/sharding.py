"""Carrying out a memory plan that shards the model: its weights before the dry run, and its state after."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from mpt.config import Config
from mpt.distributed.backend import Backend
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.distributed.reducer import Reducer
from mpt.engine.clock import Clock
from mpt.engine.state.base import ModelState, NamedTensors
from mpt.engine.state.owned_weights import OwnedWeights
from mpt.engine.state.sharded_optimizer import ShardedOptimizerState
from mpt.engine.transport import bucket_elements
from mpt.optim.groups import group_parameters
from mpt.precision.mode import Precision
from mpt.precision.modules import fp32_parameters
from mpt.precision.placement import FrozenWeights
from mpt.worker.memory_plan import MemoryPlan

if TYPE_CHECKING:
    from mpt.engine.state.fsdp_model import FullyShardedModel


class ShardedModel:
    """Takes a model on the host, and leaves on the device only what the plan gives this worker."""

    def __init__(
        self,
        config: Config,
        plan: MemoryPlan,
        model: nn.Module,
        precision: Precision,
        group: Group,
        backend: Backend,
        clock: Clock,
    ) -> None:
        self._config, self._plan, self._precision = config, plan, precision
        self._group, self._handle, self._clock = group, backend.handle, clock
        self._groups = group_parameters(config, model)
        self._weights = self._shard_fully(model) if plan.sharding == "full" else self._deal_masters(model)

    def load_weights(self, weights: NamedTensors) -> None:
        """Take a checkpoint's fp32 weights, which the model on the host might have rounded."""
        self._weights.load(weights)

    def running_alone(self) -> contextlib.AbstractContextManager[None]:
        """Let each worker run any passes. All workers enter it, and no collective may run inside."""
        if isinstance(self._weights, OwnedWeights):
            return contextlib.nullcontext()
        return self._weights.independent()

    def build_state(self, filler: Callable[[], Tensor], reducer: Reducer, buffers: LiveBuffers) -> ModelState:
        """`filler` runs the forward pass of a worker that has no samples left, and returns its loss."""
        config, weights, groups, precision = self._config, self._weights, self._groups, self._precision
        group, clock = self._group, self._clock
        if isinstance(weights, OwnedWeights):
            keeps = self._plan.keeps_gradients
            return ShardedOptimizerState(
                config, weights, groups, precision, keeps, self._handle, group, reducer, buffers, clock
            )
        from mpt.engine.state.fully_sharded import FullyShardedState

        return FullyShardedState(config, weights, groups, precision, filler, group, reducer, buffers, clock)

    def _deal_masters(self, model: nn.Module) -> OwnedWeights:
        section, precision = self._config.precision, self._precision
        halves = self._half_dtypes(model, trainable=True) if section.cast_model else {}
        elements = bucket_elements(self._config.distributed)
        weights = OwnedWeights(
            model, self._groups, self._plan, halves, elements, self._group, self._handle, precision.device
        )
        FrozenWeights(model, precision.device, section.fp32_modules).settle(precision.name)
        return weights

    def _shard_fully(self, model: nn.Module) -> "FullyShardedModel":
        from mpt.engine.state.fsdp_model import FullyShardedModel  # importing FSDP2 takes a second

        # A gather carries bits, so all workers must hold a frozen weight in the same type.
        alike = len(set(self._group.gather(self._precision.name))) == 1
        halves = self._half_dtypes(model, trainable=False) if alike else {}
        offload, device = self._plan.offload == "weights", self._precision.device
        return FullyShardedModel(model, halves, offload, self._group, self._handle, device, self._clock)

    def _half_dtypes(self, model: nn.Module, trainable: bool) -> dict[str, torch.dtype]:
        kept, dtype = fp32_parameters(model, self._config.precision.fp32_modules), self._precision.dtype
        return {
            name: dtype
            for name, parameter in model.named_parameters()
            if parameter.requires_grad == trainable and name not in kept and dtype != torch.float32
        }

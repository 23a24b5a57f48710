"""Choosing an engine and a model state for the config and the workers, and putting them together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mpt.config import Config
from mpt.data.loading.order import SampleOrder
from mpt.devices.heap import release_free_memory
from mpt.distributed.averaging import Averager
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.distributed.reducer import BufferSizes
from mpt.distributed.shared_reducer import SharedReduceScatter
from mpt.distributed.step_stats import USED
from mpt.engine.accumulation import GradientAccumulator
from mpt.engine.base import Engine
from mpt.engine.batch_loss import BatchLossAccumulator
from mpt.engine.clock import Clock
from mpt.engine.data_parallel import DataParallel
from mpt.engine.local_sgd import LocalSGD
from mpt.engine.micro_batch import ForwardContext
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.profile import WorkerProfile, policy_in_force, takes_local_steps
from mpt.engine.sharding import ShardedModel
from mpt.engine.state.base import ModelState
from mpt.engine.state.local import LocalState
from mpt.engine.state.replicated import ReplicatedState, SharedMemoryState
from mpt.engine.step import Stepper
from mpt.engine.transport import Transport
from mpt.engine.weights import SavedWeights
from mpt.errors import InputError
from mpt.optim.build import build_optimizer
from mpt.optim.ema import MovingAverage
from mpt.optim.flat import state_kinds
from mpt.optim.groups import ParameterGroup
from mpt.optim.schedule import Schedule
from mpt.precision.flat import FlatLayout, FlatStorage
from mpt.precision.master import MasterWeights
from mpt.precision.mode import Precision
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.precision.scaler import LossScaler


@dataclass
class EngineBuilder:
    config: Config
    group: Group
    forward: ForwardContext
    precision: Precision
    profiles: Sequence[WorkerProfile]  # by rank
    groups: Sequence[ParameterGroup]
    schedule: Schedule
    loader: MicroBatchLoader
    transport: Transport
    order: SampleOrder
    clock: Clock
    events: EventQueue
    debugger: OverflowDebugger
    saved_weights: SavedWeights
    sharded: ShardedModel | None = None

    def build(self) -> Engine:
        if self.sharded:
            return DataParallel(*self._engine_parts(self._sharded_state(self.sharded), self.profiles))
        if not takes_local_steps(self.config, self.group.size):
            state = (
                self._replicated_state() if self.group.size > 1 else LocalState(*self._parts(self._zeros()))
            )
            return DataParallel(*self._engine_parts(state, self.profiles))
        weights = self._zeros()
        parts = self._engine_parts(LocalState(*self._parts(weights)), [self.profiles[self.group.rank]])
        reducer = self.transport.all_reducer(BufferSizes(self._layout.size, self._buffers.size, USED))
        return LocalSGD(*parts, averager=Averager(reducer, weights, self._buffers), clock=self.clock)

    def _sharded_state(self, sharded: ShardedModel) -> ModelState:
        trainable = [p for p in self.forward.model.parameters() if p.requires_grad]
        sizes = BufferSizes(sum(p.ndim == 0 for p in trainable), self._buffers.size, USED + len(trainable))
        return sharded.build_state(
            self.loader.filler, self.transport.collective_reducer(sizes), self._buffers
        )

    def _replicated_state(self) -> ModelState:
        layout, section = self._layout, self.config.optimizer
        sizes = BufferSizes(layout.size, self._buffers.size, USED + len(layout.names))
        if section.name and section.is_flat and not self._writes_weights:
            kinds = state_kinds(section.name, [{**section.options(), **each.options} for each in self.groups])
            if memory := self.transport.shared_memory(sizes, extra_payloads=1 + len(kinds)):
                scatter = SharedReduceScatter(self.group, sizes, memory, self.config.distributed.sync_delay)
                parts = self._parts(memory.take(layout.size), scatter.payload, lambda t: memory.take(len(t)))
                return SharedMemoryState(*parts, reducer=scatter)
        names = [name for name, _ in self.forward.model.named_parameters()]
        reducer = self.transport.all_reducer(sizes, self.transport.buckets(layout, names))
        return ReplicatedState(*self._parts(self._zeros(), reducer.payload), reducer=reducer)

    def _parts(
        self,
        weights: Tensor,
        gradients: Tensor | None = None,
        allocate: Callable[[Tensor], Tensor] = torch.zeros_like,
    ) -> tuple[Any, ...]:
        """The arguments of a state that holds the whole model, in these flat buffers."""
        config, section = self.config, self.config.precision
        masters = MasterWeights(
            self.forward.model,
            self.precision.dtype if section.cast_model else torch.float32,
            fp32_modules=section.fp32_modules,
            storage=FlatStorage(self._layout, weights, gradients),
        )
        if self.precision.name == "fp16" and section.scaler.strategy == "auto":
            masters.watch_peak()
        release_free_memory()  # the model's first copy, before the optimizer's state is made
        optimizer = build_optimizer(config, self.groups, self._layout, weights, allocate)
        ema = MovingAverage(weights, config.ema.decay, config.ema.every) if config.ema else None
        return self.group, masters, optimizer, ema, self._buffers, self.clock

    def _engine_parts(self, state: ModelState, stepping_together: Sequence[WorkerProfile]) -> tuple[Any, ...]:
        config, scaler = self.config, None
        if any(profile.plan.precision == "fp16" for profile in stepping_together):
            scaler = LossScaler(**config.precision.scaler.model_dump())
        accumulator = self._accumulator(state)
        stepper = Stepper(config, state, accumulator, self.precision, scaler, self.debugger, self.events)
        unlike = len({profile.plan.hardware for profile in self.profiles}) > 1
        drifts = unlike or not config.optimizer.is_flat or self._writes_weights
        model, saved = self.forward.model, self.saved_weights
        return self.group, model, state, stepper, self.loader, self.schedule, saved, self.events, drifts

    def _accumulator(self, state: ModelState) -> GradientAccumulator:
        parts = state, self.loader, self.precision, self.clock, self.events
        if not self.forward.objective.whole_batch:
            return GradientAccumulator(*parts)
        if policy_in_force(self.config, self.group.size) == "el-che":
            raise InputError(
                "a loss over the whole batch needs all workers in each step, and under el-che they step "
                "apart. Set distributed.policy=balanced."
            )
        return BatchLossAccumulator(*parts, self.forward, self.group, self.order)

    def _zeros(self) -> Tensor:
        return torch.zeros(self._layout.size, dtype=torch.float32, device=self.forward.device)

    @cached_property
    def _layout(self) -> FlatLayout:
        parameters = dict(self.forward.model.named_parameters())
        return FlatLayout({name: parameters[name] for each in self.groups for name in each.names})

    @cached_property
    def _buffers(self) -> LiveBuffers:
        return LiveBuffers(
            self.forward.model, set().union(*(p.live_buffers for p in self.profiles)), self.forward.device
        )

    @property
    def _writes_weights(self) -> bool:
        return any(profile.writes_weights for profile in self.profiles)

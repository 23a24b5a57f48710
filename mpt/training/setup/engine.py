"""Building a worker's engine from the plan: the model's place on the device, its state, and its steps.

Each arrangement of the model is one method that returns a `ModelState`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from mpt.devices.kinds import is_host
from mpt.distributed.averaging import Averager
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.collective_reducer import Bucket, CollectiveReducer, cut_buckets
from mpt.distributed.reducer import BufferSizes, Reducer
from mpt.distributed.shared_memory import SharedMemory, open_shared_memory
from mpt.distributed.shared_reducer import SharedAllReduce, SharedReduceScatter, bytes_needed
from mpt.distributed.stage_link import StageLink
from mpt.distributed.step_stats import USED
from mpt.engine.accumulation import GradientAccumulator
from mpt.engine.base import Engine, Synchronous
from mpt.engine.batch_loss import BatchLossAccumulator
from mpt.engine.clock import Clock
from mpt.engine.local_sgd import LocalSGD
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.pipeline import PipelineAccumulator
from mpt.engine.state.base import ModelState
from mpt.engine.state.local import LocalState, Trainables
from mpt.engine.state.owned_weights import OwnedWeights
from mpt.engine.state.replicated import ReplicatedState, SharedMemoryState
from mpt.engine.state.sharded_optimizer import ShardedOptimizerState
from mpt.engine.state.staged import StageState
from mpt.engine.step import Stepper
from mpt.engine.weights import SavedWeights
from mpt.errors import InputError
from mpt.models.stages import Stage
from mpt.optim.build import build_optimizer
from mpt.optim.ema import MovingAverage
from mpt.optim.flat import state_kinds
from mpt.optim.groups import group_parameters
from mpt.optim.schedule import Schedule
from mpt.precision.flat import FlatLayout, FlatStorage
from mpt.precision.master import MasterWeights
from mpt.precision.mode import Precision
from mpt.precision.modules import fp32_parameters
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.precision.placement import FrozenWeights
from mpt.precision.scaler import LossScaler
from mpt.training.plan import RunPlan
from mpt.training.setup.load import Loaded, Worker

DDP_BUCKET_MB = 25


class EngineBuilder:
    """Call `build_state`, and then `build_engine` with what it returned."""

    def __init__(
        self,
        worker: Worker,
        loaded: Loaded,
        plan: RunPlan,
        precision: Precision,
        loader: MicroBatchLoader,
        clock: Clock,
        stage: Stage | None,
    ) -> None:
        self._worker, self._loaded, self._plan, self._precision = worker, loaded, plan, precision
        self._loader, self._clock, self._stage = loader, clock, stage
        self._config, self._group, self._model = worker.job.config, worker.group, loaded.model
        self._cast_model = plan.workers[worker.group.rank].cast_model
        self._groups = group_parameters(self._config, loaded.model)
        self._averager: Averager | None = None
        self._links: tuple[StageLink | None, StageLink | None] = None, None

    def build_state(self) -> ModelState:
        builders: dict[str, Callable[[], ModelState]] = {
            "none": self._local_state
            if self._plan.local_steps or self._group.size == 1
            else self._replicated,
            "optimizer": self._sharded_optimizer,
            "pipeline": self._stage_state,
            "full": self._fully_sharded,
        }
        return builders[self._plan.memory.sharding]()

    def build_engine(self, state: ModelState, schedule: Schedule) -> Engine:
        config, plan, group, events = self._config, self._plan, self._group, self._worker.events
        together = [plan.workers[group.rank]] if plan.local_steps else plan.workers
        scaled = any(each.precision == "fp16" for each in together)
        scaler = LossScaler(**config.precision.scaler.model_dump()) if scaled else None
        key, preserved = self._worker.precision_key, self._loaded.forward.code_preserved
        debugger = OverflowDebugger(
            self._model, self._precision, config.precision, group.rank, key, preserved
        )
        stepper = Stepper(config, state, self._accumulator(state), self._precision, scaler, debugger, events)
        holds_frozen = plan.memory.sharding in ("none", "optimizer") and plan.memory.offload != "frozen"
        saved = SavedWeights(self._model, holds_frozen and not self._loaded.built.adapter_only)
        rest = stepper, self._loader, schedule, saved, events, plan.replicas_drift
        if self._averager and isinstance(state, LocalState):
            return LocalSGD(group, self._model, state, *rest, self._averager, self._clock)
        return Synchronous(group, self._model, state, *rest)

    def _local_state(self) -> ModelState:
        layout = self._layout()
        weights = self._zeros(layout)
        state = LocalState(self._group, self._trainables(layout, weights), self._buffers, self._clock)
        if self._plan.local_steps:
            reducer = self._all_reducer(BufferSizes(layout.size, self._buffers.size, USED))
            self._averager, state.transport = Averager(reducer, weights, self._buffers), reducer.name
        return state

    def _replicated(self) -> ModelState:
        layout, section, group = self._layout(), self._config.optimizer, self._group
        sizes = BufferSizes(layout.size, self._buffers.size, USED + len(layout.names))
        if section.name and section.is_flat and not self._plan.writes_weights:
            kinds = state_kinds(section.name, [section.options() | each.options for each in self._groups])
            if memory := self._shared_memory(sizes, extra_payloads=1 + len(kinds)):
                scatter = SharedReduceScatter(group, sizes, memory, self._config.distributed.sync_delay)
                weights, take = memory.take(layout.size), memory.take
                shared = self._trainables(layout, weights, scatter.payload, lambda like: take(len(like)))
                return SharedMemoryState(group, shared, self._buffers, self._clock, scatter)
        reducer = self._all_reducer(sizes, self._buckets(layout))
        trainables = self._trainables(layout, self._zeros(layout), reducer.payload)
        return ReplicatedState(group, trainables, self._buffers, self._clock, reducer)

    def _stage_state(self) -> ModelState:
        group, model, cut = self._group, self._model, self._plan.cuts[self._group.rank]
        assert self._stage is not None
        held, absent = cut.held(model), cut.absent(model)
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        layout = self._layout([name for name, weight in trainable.items() if weight in held])
        live = [n for n in self._plan.live_buffers if model.get_submodule(n.rpartition(".")[0]) not in absent]
        gathered = [set(names) for names in group.gather([*layout.names, *live])]
        holders = {name: [rank for rank, own in enumerate(gathered) if name in own] for name in trainable}
        owners = {}
        for name in sorted(self._plan.live_buffers):
            # Stages before the one that updates a buffer never reach it, and those after it feed it zeros.
            ranks = [rank for rank in self._plan.stage_ranks if name in gathered[rank]]
            owners[name] = next((r for r in ranks if name in self._plan.cuts[r].updated_buffers), ranks[-1])
        reducer = self._collective_reducer(BufferSizes(0, 0, USED + len(trainable)))
        before, after = self._links = StageLink.to_neighbours(group, self._plan.stage_ranks)
        if before:
            self._stage.receive = lambda: before.receive()[0]
        if after:
            self._stage.send = after.send
        trainables, links = self._trainables(layout, self._zeros(layout)), list(filter(None, self._links))
        state = StageState(
            group, trainables, self._buffers, self._clock, model, holders, owners, reducer, links
        )
        if self._loaded.checkpoint:
            state.load_weights(self._loaded.checkpoint.tensors("model"))
        return state

    def _sharded_optimizer(self) -> ModelState:
        config, group, memory, handle = (
            self._config,
            self._group,
            self._plan.memory,
            self._worker.backend.handle,
        )
        halves = self._half_dtypes(trainable=True) if self._cast_model else {}
        weights = OwnedWeights(
            self._model,
            self._groups,
            memory,
            halves,
            self._bucket_elements,
            group,
            handle,
            self._worker.device,
        )
        FrozenWeights(self._model, self._worker.device, config.precision.fp32_modules).settle(
            self._precision.name
        )
        if self._loaded.checkpoint:
            weights.load(self._loaded.checkpoint.tensors("model"))
        return ShardedOptimizerState(
            config,
            weights,
            self._groups,
            self._precision,
            memory.keeps_gradients,
            handle,
            group,
            self._sharded_reducer(),
            self._buffers,
            self._clock,
        )

    def _fully_sharded(self) -> ModelState:
        from mpt.engine.state.fsdp_model import FullyShardedModel  # importing FSDP2 takes a second
        from mpt.engine.state.fully_sharded import FullyShardedState

        worker, group, clock = self._worker, self._group, self._clock
        # A gather carries bits, so all workers must hold a frozen weight in the same type.
        alike = len({each.precision for each in self._plan.workers}) == 1
        halves, offload = self._half_dtypes(trainable=False) if alike else {}, self._plan.memory.offload
        model = FullyShardedModel(
            self._model, halves, offload == "weights", group, worker.backend.handle, worker.device, clock
        )
        if self._loaded.checkpoint:
            model.load(self._loaded.checkpoint.tensors("model"))
        filler, reducer = self._loader.filler, self._sharded_reducer()
        return FullyShardedState(
            self._config, model, self._groups, self._precision, filler, group, reducer, self._buffers, clock
        )

    def _trainables(
        self,
        layout: FlatLayout,
        weights: Tensor,
        gradients: Tensor | None = None,
        allocate: Callable[[Tensor], Tensor] = torch.zeros_like,
    ) -> Trainables:
        """Move the trainable weights of a layout into flat buffers, and give them an optimizer."""
        config, section = self._config, self._config.precision
        dtype = self._precision.dtype if self._cast_model else torch.float32
        storage = FlatStorage(layout, weights, gradients)
        masters = MasterWeights(self._model, dtype, fp32_modules=section.fp32_modules, storage=storage)
        if self._precision.name == "fp16" and section.scaler.strategy == "auto":
            masters.watch_peak()
        self._worker.release_memory()  # the model's first copy, before the optimizer's state is made
        optimizer = build_optimizer(config, self._groups, layout, weights, allocate)
        ema = MovingAverage(weights, config.ema.decay, config.ema.every) if config.ema else None
        return Trainables(masters, optimizer, ema)

    def _accumulator(self, state: ModelState) -> GradientAccumulator:
        loaded, group = self._loaded, self._group
        parts = state, self._loader, self._precision, self._clock, self._worker.events
        if self._stage:
            number = self._plan.stage_ranks.index(group.rank)
            return PipelineAccumulator(*parts, self._stage, number, group.size - 1 - number, *self._links)
        if not loaded.objective.whole_batch:
            return GradientAccumulator(*parts)
        if self._plan.policy == "el-che":
            raise InputError(
                "a loss over the whole batch needs all workers in each step, and under el-che they step "
                "apart. Set distributed.policy=balanced."
            )
        return BatchLossAccumulator(*parts, loaded.forward, group, loaded.order)

    def _layout(self, names: Sequence[str] | None = None) -> FlatLayout:
        parameters = dict(self._model.named_parameters())
        kept = set(parameters if names is None else names)
        return FlatLayout(
            {name: parameters[name] for each in self._groups for name in each.names if name in kept}
        )

    def _zeros(self, layout: FlatLayout) -> Tensor:
        return torch.zeros(layout.size, dtype=torch.float32, device=self._worker.device)

    @cached_property
    def _buffers(self) -> LiveBuffers:
        return LiveBuffers(self._model, self._plan.live_buffers, self._worker.device)

    def _half_dtypes(self, trainable: bool) -> dict[str, torch.dtype]:
        kept, dtype = fp32_parameters(self._model, self._config.precision.fp32_modules), self._precision.dtype
        return {
            name: dtype
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad == trainable and name not in kept and dtype != torch.float32
        }

    def _shared_memory(self, sizes: BufferSizes, extra_payloads: int = 0) -> SharedMemory | None:
        """Return shared memory for a reducer and this many more payloads, if the workers can share."""
        section = self._config.distributed
        if not (section.shared_memory and self._plan.on_one_cpu_host):
            return None
        size = bytes_needed(sizes, self._group.size) + extra_payloads * SharedMemory.room_for(sizes.payload)
        memory = open_shared_memory(self._group, size)
        # An overlapped sync runs beside the worker's own compute, and must not spin on its core.
        if memory and not (section.sync_delay or section.el_che.overlap is True):
            memory.spins = bool(self._worker.spec.cores)
        return memory

    def _all_reducer(self, sizes: BufferSizes, buckets: Sequence[Bucket] = ()) -> Reducer:
        if memory := self._shared_memory(sizes):
            return SharedAllReduce(self._group, sizes, memory, self._config.distributed.sync_delay)
        return self._collective_reducer(sizes, buckets)

    def _collective_reducer(self, sizes: BufferSizes, buckets: Sequence[Bucket] = ()) -> Reducer:
        worker, delay = self._worker, self._config.distributed.sync_delay
        return CollectiveReducer(
            self._group, sizes, worker.device, backend=worker.backend, buckets=buckets, delay=delay
        )

    def _sharded_reducer(self) -> Reducer:
        """Return a reducer for what is not sharded: single numbers, buffers and statistics."""
        trainable = [weight for weight in self._model.parameters() if weight.requires_grad]
        scalars = sum(weight.ndim == 0 for weight in trainable)
        return self._collective_reducer(BufferSizes(scalars, self._buffers.size, USED + len(trainable)))

    def _buckets(self, layout: FlatLayout) -> list[Bucket]:
        """Cut the gradients into buckets, where an accelerator can send them while it computes."""
        on_cpus = all(is_host(each.device) for each in self._plan.workers)
        if on_cpus and self._config.distributed.bucket_cap_mb is None:
            return []
        places = {name: place for place, (name, _) in enumerate(self._model.named_parameters())}
        return cut_buckets(layout.offsets, [places[name] for name in layout.names], self._bucket_elements)

    @property
    def _bucket_elements(self) -> int:
        return round((self._config.distributed.bucket_cap_mb or DDP_BUCKET_MB) * 2**20 / 4)

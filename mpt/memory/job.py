"""Planning a job's memory from its model, which need have no weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from mpt.config import Config
from mpt.data.source import Source
from mpt.fastpath.path import Optimization
from mpt.memory.activations import Loss, PassTracer
from mpt.memory.data_flow import Behaviour
from mpt.memory.model_size import measure_size
from mpt.memory.obstacles import SKIPPED_BLOCKS, find_obstacles
from mpt.memory.planner.decision import Decision, decide
from mpt.memory.planner.inputs import Compute, Obstacle, PassCost, PlannedDevice, TokenLengths, Workload
from mpt.memory.planner.workload import workload_of
from mpt.memory.samples import all_counted, counted_share, has_batch_norm, smallest_pass
from mpt.tasks.objective import Objective
from mpt.tasks.task import Task


@dataclass(frozen=True)
class PlanningJob:
    """As much of a job as planning needs."""

    config: Config
    model: nn.Module
    task: Task
    lengths: TokenLengths | None
    obstacles: tuple[Obstacle, ...] = ()  # that are known without a trace
    source: Source | None = None  # the training data, where it could be read

    def plan(
        self,
        devices: Sequence[PlannedDevice],
        link_speed: float,
        batches: Mapping[int, Any],
        say: Callable[[str], None] = lambda _: None,
    ) -> Decision:
        """Trace passes on `batches`, and plan by them. The task stays prepared for a copy of the model."""
        share = None
        if self.source is not None and self.task.takes_fast_path and self.config.train.fast_path:
            share = counted_share(self.source)
        # The head runs on counted tokens. Its memory is that of the worst pass, and its time of a usual one.
        if share is not None:
            batches = {size: all_counted(batch) for size, batch in batches.items()}
        tracer = PassTracer(
            self.model,
            self._loss_function,
            batches,
            self.config.precision,
            on_gpu=not all(device.is_cpu for device in devices),
            ceiling=max(device.memory_bytes for device in devices),
            head_share=1.0 if share is None else share,
            say=say,
        )
        precision = self.config.precision
        compute: Compute = "fp32" if not devices[0].half else "cast" if precision.cast_model else "autocast"
        seen = tracer.watch(compute, bool(precision.gradient_checkpointing))
        workload = self._workload(devices, link_speed, seen, tracer.pass_cost, tracer.failure is None)
        decision = decide(self.config, workload, devices)
        return self._with_caveats(decision, tracer.failure)

    def plan_untraced(self, devices: Sequence[PlannedDevice], link_speed: float, failure: str) -> Decision:
        """Plan for a model whose trace has failed."""
        workload = self._workload(devices, link_speed, Behaviour(), lambda *_: None, is_traced=False)
        return self._with_caveats(decide(self.config, workload, devices), failure)

    def without_activations(self, devices: Sequence[PlannedDevice]) -> Workload:
        """Return the workload as far as it is known without a trace."""
        size = measure_size(self.config, self.model, Behaviour())
        least = smallest_pass(self.config, self.model)
        return workload_of(
            self.config, size, devices, batch_size=self.task.batch_size, min_pass=least, lengths=self.lengths
        )

    def _workload(
        self,
        devices: Sequence[PlannedDevice],
        link_speed: float,
        seen: Behaviour,
        traced: Callable[[Compute, bool], PassCost | None],
        is_traced: bool,
    ) -> Workload:
        config, model = self.config, self.model
        whole_batch = self.task.whole_batch or config.batch_loss is not None
        workload = workload_of(
            config,
            measure_size(config, model, seen),
            devices,
            batch_size=self.task.batch_size,
            min_pass=smallest_pass(config, model),
            lengths=self.lengths,
            obstacles=(
                *self.obstacles,
                *[SKIPPED_BLOCKS] * self.task.skips_blocks,
                *find_obstacles(config, model, whole_batch, seen, is_traced),
            ),
            traced=traced,
        )
        samples_interact = bool(config.step or config.loss) or has_batch_norm(model)
        return dataclasses.replace(workload, link_speed=link_speed, samples_interact=samples_interact)

    def _loss_function(self, model: nn.Module) -> Loss:
        self.task.prepare(model, check=False)
        if path := self.task.fast_path:
            # A traced batch repeats one sample, and real ones need share nothing.
            path.use(path.optimizations - {Optimization.SHARED_PREFIXES})
        objective = Objective(self.config, self.task)
        return lambda batch, samples: objective.train(model, batch, samples).loss

    def _with_caveats(self, decision: Decision, failure: str | None) -> Decision:
        caveats = []
        if failure:
            caveats.append(
                f"The memory plan leaves activations out: a pass cannot run without data ({failure})."
            )
        if self.config.optimizer.name is None:
            caveats.append("The memory plan counts the state of optimizer.target as AdamW's.")
        return dataclasses.replace(decision, caveats=caveats)

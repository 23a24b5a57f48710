"""Planning a job's memory from its model, which need have no weights."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from mpt.config import Config
from mpt.fastpath.path import Optimization
from mpt.memory.activations import UNKNOWN, Loss, PassTracer
from mpt.memory.model_size import measure_size
from mpt.memory.planner.choice import untraced_plan
from mpt.memory.planner.decision import Decision, decide
from mpt.memory.planner.inputs import Device, TokenLengths, Workload
from mpt.memory.planner.workload import workload_of
from mpt.tasks.objective import Objective
from mpt.tasks.task import Task
from mpt.worker.memory_plan import MemoryPlan


def plan_job(
    config: Config,
    model: nn.Module,
    task: Task,
    batches: Mapping[int, Any],
    lengths: TokenLengths | None,
    devices: Sequence[Device],
) -> Decision:
    """`batches` are those of `mpt.memory.samples`, from the smallest pass that the model takes.

    It leaves `task` prepared for a copy of the model.
    """
    tracer = PassTracer(
        model,
        functools.partial(_loss_function, config, task),
        batches,
        config.precision,
        on_gpu=not all(device.is_cpu for device in devices),
        ceiling=max(device.memory_bytes for device in devices),
    )
    workload = workload_of(config, measure_size(config, model), tracer.pass_bytes, min(batches))
    decision = decide(config, dataclasses.replace(workload, lengths=lengths), devices)
    return _with_caveats(decision, config, tracer.failure)


def plan_without_tracing(
    config: Config, model: nn.Module, least: int, devices: Sequence[Device], failure: str
) -> Decision:
    """For a model whose trace has failed. `least` is the smallest pass that it takes."""
    return _with_caveats(decide(config, _state_alone(config, model, least), devices), config, failure)


def roomy_job(config: Config, model: nn.Module, devices: Sequence[Device]) -> MemoryPlan | None:
    """The plain plan, if there is so much room that no pass need be traced."""
    return untraced_plan(_state_alone(config, model, 1), devices)


def _loss_function(config: Config, task: Task, model: nn.Module) -> Loss:
    task.prepare(model, check=False)
    if path := task.fast_path:
        # A traced batch repeats one sample, and real ones need share nothing.
        path.use(path.optimizations - {Optimization.SHARED_PREFIXES})
    objective = Objective(config, task)
    return lambda batch, samples: objective.train(model, batch, samples).loss


def _state_alone(config: Config, model: nn.Module, least: int) -> Workload:
    return workload_of(config, measure_size(config, model), lambda *_: UNKNOWN, least)


def _with_caveats(decision: Decision, config: Config, failure: str | None) -> Decision:
    caveats = []
    if failure:
        caveats.append(f"The memory plan leaves activations out: a pass cannot run without data ({failure}).")
    if config.optimizer.name is None:
        caveats.append("The memory plan counts the state of optimizer.target as AdamW's.")
    return dataclasses.replace(decision, caveats=caveats)

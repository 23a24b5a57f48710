"""Building a worker's engine, once every worker's dry run is known."""

from collections.abc import Sequence

import torch

from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.base import Engine
from mpt.engine.build import EngineBuilder
from mpt.engine.clock import Clock
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.profile import WorkerProfile
from mpt.engine.transport import Transport
from mpt.engine.weights import SavedWeights
from mpt.optim.groups import group_parameters
from mpt.optim.schedule import build_schedule
from mpt.precision.mode import Precision
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.runs.events import Note
from mpt.training.setup.build import Setup


def build_engine(
    setup: Setup,
    group: Group,
    precision: Precision,
    profiles: Sequence[WorkerProfile],
    clock: Clock,
    events: EventQueue,
) -> Engine:
    config, model, plan = setup.config, setup.model, profiles[group.rank].plan
    engine = EngineBuilder(
        config=config,
        group=group,
        forward=setup.forward,
        precision=precision,
        profiles=profiles,
        groups=group_parameters(config, model),
        schedule=build_schedule(config, setup.order.steps_per_epoch, setup.total_steps),
        # Before any pipe or shared memory is opened, which forked loaders would otherwise hold open.
        loader=MicroBatchLoader(
            setup.forward, plan.micro_batch_size, setup.min_batch_size, plan.loader_workers
        ),
        transport=Transport(config.distributed, group, setup.device, profiles, bool(setup.spec.cores)),
        clock=clock,
        events=events,
        debugger=OverflowDebugger(model, precision, config.precision, group.rank, setup.precision_key),
        saved_weights=SavedWeights(model, watches_frozen=not setup.model_origin["adapter_only"]),
    ).build()
    if config.train.compile:
        events.send(*_compile(setup, precision, config.train.compile))
    return engine


def _compile(setup: Setup, precision: Precision, mode: bool | str) -> list[Note]:
    device, rank = setup.device, setup.rank
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        message = f"Rank {rank} runs uncompiled: torch.compile needs a GPU of compute capability 7.0 or more."
        return [Note(severity="info", code="not-compiled", rank=rank, message=message)]
    # Inductor's disk cache cannot see fp32_ops.
    torch.compiler.config.cache_key_tag += repr(precision)
    setup.model.compile(mode=mode if isinstance(mode, str) else None)
    return []

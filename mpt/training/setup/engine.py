"""Building a worker's engine, once every worker's dry run is known."""

from collections.abc import Sequence

from mpt.devices.heap import release_free_memory
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.base import Engine
from mpt.engine.build import EngineBuilder
from mpt.engine.clock import Clock
from mpt.engine.compile import compile_model
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.profile import WorkerProfile, takes_local_steps
from mpt.engine.sharding import ShardedModel
from mpt.engine.transport import Transport
from mpt.engine.weights import SavedWeights
from mpt.optim.groups import group_parameters
from mpt.optim.schedule import Schedule
from mpt.precision.mode import Precision
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.training.setup.build import Setup
from mpt.training.setup.pass_size import token_budget


def build_engine(
    setup: Setup,
    group: Group,
    precision: Precision,
    profiles: Sequence[WorkerProfile],
    schedule: Schedule,
    clock: Clock,
    events: EventQueue,
    sharded: ShardedModel | None,
) -> Engine:
    config, model, plan = setup.config, setup.model, profiles[group.rank].plan
    watches_frozen = not setup.model_origin["adapter_only"] and setup.plan.sharding != "full"
    release_free_memory()
    engine = EngineBuilder(
        config=config,
        group=group,
        forward=setup.forward,
        precision=precision,
        profiles=profiles,
        groups=group_parameters(config, model),
        schedule=schedule,
        # Before any pipe or shared memory is opened, which forked loaders would otherwise hold open.
        loader=MicroBatchLoader(
            setup.forward,
            plan.micro_batch_size,
            setup.min_batch_size,
            plan.loader_workers,
            token_budget(setup, plan.micro_batch_tokens),
        ),
        transport=Transport(
            config.distributed, group, setup.backend, setup.device, profiles, bool(setup.spec.cores)
        ),
        order=setup.order,
        clock=clock,
        events=events,
        debugger=OverflowDebugger(
            model, precision, config.precision, group.rank, setup.precision_key, setup.forward.code_preserved
        ),
        saved_weights=SavedWeights(model, watches_frozen),
        sharded=sharded,
    ).build()
    if config.train.compile:
        on_gpus = any(profile.plan.device != "cpu" for profile in profiles)
        in_buckets = on_gpus and group.size > 1 and not takes_local_steps(config, group.size)
        events.send(*compile_model(model, config.train.compile, precision, group.rank, in_buckets))
    release_free_memory()
    return engine

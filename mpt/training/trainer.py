"""The parts of one worker, and how they are put together."""

from dataclasses import dataclass

import torch

from mpt.config import Config
from mpt.data.prefetch import Prefetcher
from mpt.distributed.averaging import Averager
from mpt.distributed.buffers import LiveBuffers
from mpt.distributed.group import Group
from mpt.precision.flat import FlatLayout, FlatStorage
from mpt.precision.layout import to_channels_last
from mpt.precision.master import MasterWeights
from mpt.precision.mode import Precision
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.precision.scaler import LossScaler
from mpt.runs.events import Note
from mpt.training.backward import Accumulator
from mpt.training.clock import clock_for
from mpt.training.columns import Column
from mpt.training.ema import MovingAverage
from mpt.training.groups import ParameterGroup, group_parameters
from mpt.training.ledger import Ledger
from mpt.training.mail import Mail
from mpt.training.materials import Materials
from mpt.training.optimizer import FlatOptimizer, Optimizer
from mpt.training.own_optimizer import OwnOptimizer
from mpt.training.passes import PassContext
from mpt.training.planners import BatchPlanner
from mpt.training.policies import LocalSteps, Lockstep, Policy
from mpt.training.replica import Replica
from mpt.training.schedule import Schedule, build_schedule
from mpt.training.step import Stepper
from mpt.training.trial import Trial, TrialResult, wants_channels_last
from mpt.training.wiring import Links, Wiring
from mpt.worker.context import WorkerContext
from mpt.worker.job import Job


@dataclass(frozen=True)
class Trainer:
    job: Job
    group: Group
    materials: Materials
    results: list[TrialResult]  # by rank
    channels_last: bool
    policy_name: str
    links: Links
    feed: Prefetcher
    stepper: Stepper
    schedule: Schedule
    planner: BatchPlanner
    policy: Policy
    ema: MovingAverage | None
    ledger: Ledger


def assemble(job: Job, group: Group, life: WorkerContext, materials: Materials, mail: Mail) -> Trainer:
    config, model, device, source = job.config, materials.built.module, materials.device, materials.data.train
    groups = group_parameters(config, model)
    schedule = build_schedule(config, materials.order.steps_per_epoch, materials.total_steps)
    forward = PassContext(model, materials.objective, source, device, config.seed, group.rank)
    trial = Trial(job, materials, forward, group.size, mail)
    results = group.gather(trial.run())
    own = results[group.rank]
    mail.meet_scalars(own.scalars)
    channels_last = wants_channels_last(
        config, results, materials.saved["channels_last"] if materials.saved else None
    )
    if channels_last:
        to_channels_last(model)
    # Before any pipe or shared memory is opened, which forked loaders would otherwise hold open.
    feed = Prefetcher(source, device, own.plan.loader_workers)

    parameters = dict(model.named_parameters())
    layout = FlatLayout({name: parameters[name] for each in groups for name in each.names})
    buffers = LiveBuffers(model, set().union(*(result.live_buffers for result in results)))
    wiring = Wiring(config, group, materials, results)
    links = wiring.links(layout, groups, buffers.size)
    storage = FlatStorage(layout, links.gradients.weights_like(), links.gradients.payload)
    masters = _master_weights(config, forward, trial.precision, storage)
    replica = Replica(
        forward, trial.precision, masters, buffers, own.plan.micro_batch_size, materials.min_batch_size
    )

    if config.train.compile:
        mail.send(*_compile(replica, config.train.compile))

    together = [own] if links.weights else results
    scaler = None
    if any(result.plan.precision == "fp16" for result in together):
        scaler = LossScaler(**config.precision.scaler.model_dump())
        if scaler.watches_peak and own.plan.precision == "fp16":
            masters.watch_peak()
    clock, optimizer = clock_for(device, materials.seat.slowdown), _optimizer(config, groups, masters, links)
    accumulator = Accumulator(replica, feed, links.gradients, clock, mail, life)
    doctor = OverflowDebugger(model, trial.precision, config.precision, group.rank, materials.precision_key)
    stepper = Stepper(
        config, replica, accumulator, links.gradients, optimizer, scaler, doctor, clock, mail, life
    )
    policy: Policy = Lockstep(stepper, schedule)
    if links.weights:
        policy = LocalSteps(stepper, schedule, Averager(links.weights, storage.weights, buffers, Column.WORK))
    return Trainer(
        job=job,
        group=group,
        materials=materials,
        results=results,
        channels_last=channels_last,
        policy_name=wiring.policy,
        links=links,
        feed=feed,
        stepper=stepper,
        schedule=schedule,
        planner=wiring.planner(links),
        policy=policy,
        ema=MovingAverage(storage.weights, config.ema.decay, config.ema.every) if config.ema else None,
        ledger=Ledger(
            mail, group.size, materials.order.steps_per_epoch, source.tokens_per_sample, optimizer.base_lr
        ),
    )


def _master_weights(
    config: Config, forward: PassContext, precision: Precision, storage: FlatStorage
) -> MasterWeights:
    section = config.precision
    dtype = precision.dtype if section.cast_model else torch.float32
    return MasterWeights(forward.model, dtype, fp32_modules=section.fp32_modules, storage=storage)


def _compile(replica: Replica, mode: bool | str) -> list[Note]:
    device, rank = replica.forward.device, replica.forward.rank
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        message = f"Rank {rank} runs uncompiled: torch.compile needs a GPU of compute capability 7.0 or more."
        return [Note(severity="info", code="not-compiled", rank=rank, message=message)]
    # Inductor's disk cache cannot see fp32_ops.
    torch.compiler.config.cache_key_tag += repr(replica.precision)
    replica.module.compile(mode=mode if isinstance(mode, str) else None)
    return []


def _optimizer(
    config: Config, groups: list[ParameterGroup], masters: MasterWeights, links: Links
) -> Optimizer:
    section = config.optimizer
    if section.name is None:
        return OwnOptimizer(config, groups, masters)
    return FlatOptimizer(
        section.name, section.options(), groups, masters.storage, links.gradients.weights_like
    )

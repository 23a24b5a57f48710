"""One worker's part in a run: build the trainer, and run it."""

import contextlib
import time

from mpt.devices.local import MemoryGauge
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.clock import clock_for
from mpt.memory.startup import releasing_files_if_capped, replan_on_out_of_memory
from mpt.optim.schedule import build_schedule
from mpt.runs.events import WorkerPlan
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from mpt.training.checkpointing import CheckpointManager
from mpt.training.loop import Trainer
from mpt.training.monitoring.busy_cores import busy_cores_notes, scheduler_seconds
from mpt.training.monitoring.metrics import MetricsRecorder
from mpt.training.monitoring.profiling import profiling
from mpt.training.monitoring.split_warnings import SplitWarnings
from mpt.training.monitoring.start import maths_notes, started_event, users_code_notes
from mpt.training.monitoring.warnings import RunMonitor
from mpt.training.planning.build import build_planner
from mpt.training.plateau import PlateauWatcher
from mpt.training.setup.build import Setup, build_setup
from mpt.training.setup.dry_run import DryRun, choose_memory_format
from mpt.training.setup.engine import build_engine
from mpt.training.setup.sharded_dry_run import ShardedDryRun
from mpt.training.state import TrainingState
from mpt.training.triggers import Triggers
from mpt.training.validation import Validator
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Job, Outcome

# Steps planned ahead for each loader process, so that prefetching survives a changing split.
LOOKAHEAD = 2


def train(job: Job, group: Group, context: WorkerContext) -> Outcome:
    with contextlib.closing(EventQueue(group)) as events:
        checkpoint = CheckpointReader.open(group, job.checkpoint)
        setup = build_setup(job, group, context, checkpoint, events)
        job = job.model_copy(update={"config": setup.config})
        with replan_on_out_of_memory(setup.plan, setup.spec, group.rank):
            trainer = start_trainer(job, setup, group, context, checkpoint, events)
            if job.check:
                trainer.try_one_round()
                outcome = Outcome(reason="completed")
            else:
                trace = RunFolder(job.run_dir).trace(group.rank) if job.profile else None
                with profiling(trace, setup.device, setup.total_steps - trainer.step) as after_round:
                    outcome = trainer.run(bool(setup.saved and not setup.saved["validated"]), after_round)
        # Not on an error: peers would see the connection close, and complain, before this worker says why.
        trainer.close()
        setup.backend.close()
        return outcome


def start_trainer(
    job: Job,
    setup: Setup,
    group: Group,
    context: WorkerContext,
    checkpoint: CheckpointReader | None,
    events: EventQueue,
) -> Trainer:
    """Measure the workers, build the trainer's parts, resume any checkpoint, and announce the start."""
    config, folder = job.config, RunFolder(job.run_dir)
    schedule = build_schedule(config, setup.order.steps_per_epoch, setup.total_steps)
    plateau = PlateauWatcher(setup, schedule, group, events)
    context.beat(Phase.EXEMPT)
    clock = clock_for(setup.device, setup.spec.slowdown, context.beat)
    if setup.plan.sharding == "none":
        dry_run = DryRun(job, setup, group.size, events)
    else:
        with releasing_files_if_capped(setup.spec, setup.model):
            dry_run = ShardedDryRun(job, setup, group, clock, events)
        if checkpoint:
            dry_run.sharded.load_weights(checkpoint.tensors("model"))
    scheduled = scheduler_seconds()
    with setup.memory_limit():
        precision, own_profile = dry_run.run()
    events.send(*busy_cores_notes(own_profile.plan, scheduled, scheduler_seconds()))
    context.beat(Phase.LOADING)
    profiles = group.gather(own_profile)
    events.register_scalars(own_profile.scalars)
    channels_last = choose_memory_format(setup, profiles)
    engine = build_engine(setup, group, precision, profiles, schedule, clock, events, dry_run.sharded)
    planner = build_planner(setup, profiles, engine.divides_update)
    metrics = MetricsRecorder(setup, group.size, engine.base_lr, MemoryGauge(setup.device), events)
    state = TrainingState(setup, profiles, channels_last, engine, planner, metrics, plateau)
    if checkpoint:
        events.announce(*state.restore(checkpoint))
    split_warnings = SplitWarnings(group.broadcast(dry_run.split_effects), config, group.size)
    trainer = Trainer(
        engine=engine,
        planner=planner,
        triggers=Triggers(job, context, group.rank, setup.order.steps_per_epoch, setup.total_steps),
        validator=Validator(setup, engine, precision, folder, group, context, events),
        checkpoints=CheckpointManager(job, group, context, events),
        plateau=plateau,
        state=state,
        metrics=metrics,
        monitor=RunMonitor(setup, profiles, engine.divides_update, events),
        split_warnings=split_warnings,
        events=events,
        clock=clock,
        group=group,
        context=context,
        step=setup.saved["step"] if setup.saved else 0,
        lookahead=max(_steps_ahead(profile.plan) for profile in profiles),
        next_phase=Phase.EXEMPT if config.train.compile else Phase.WORKING,
        memory_limit=setup.memory_limit,
    )
    shares = trainer.next_round().samples if trainer.step < setup.total_steps else [0] * group.size
    events.announce(*maths_notes(job, setup.model, profiles))
    sizes = [each.plan.micro_batch_size for each in profiles]
    events.announce(*split_warnings.at_start(sizes, any(group.gather(engine.has_divided)), job.check))
    if group.rank == 0:
        events.send(*users_code_notes(setup, profiles))
    group.barrier()
    if group.rank == 0:
        # Nothing is written until here, so that a refused start leaves the folder as it was.
        events.open(EventWriter(folder.worker_events))
        events.send(started_event(job, setup, profiles, shares, engine.transport, channels_last))
    events.flush()
    metrics.add_startup_seconds(time.time() - job.launched_at)
    return trainer


def _steps_ahead(plan: WorkerPlan) -> int:
    """A GPU worker copies the next step's batch during this one, even without loader processes."""
    return max(LOOKAHEAD * plan.loader_workers, int(plan.device != "cpu"))

"""Building the trainer: applying the plan to the model, and giving each part of the loop what it uses."""

import functools
import time
from dataclasses import replace

from mpt.balance import BatchSplitter
from mpt.devices.kinds import is_host
from mpt.devices.local import device_for
from mpt.distributed.step_stats import Column
from mpt.engine.clock import clock_for
from mpt.engine.compile import compile_model
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.token_budget import PassSizeSearch, TokenBudget
from mpt.errors import InputError
from mpt.fastpath.path import Optimization
from mpt.launch.run_folder.source_files import record_listed_files
from mpt.models.stages import Stage
from mpt.models.streaming import blocks_of, move_to_device, stream_frozen
from mpt.optim.schedule import build_schedule
from mpt.precision.layout import to_channels_last
from mpt.precision.mode import Precision
from mpt.precision.placement import FrozenWeights
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from mpt.training.checkpointing import CheckpointManager
from mpt.training.evaluation import Evaluator
from mpt.training.loop import Trainer
from mpt.training.monitoring.metrics import MetricsRecorder
from mpt.training.monitoring.speedup import SpeedupEstimate
from mpt.training.monitoring.split_warnings import SplitWarnings
from mpt.training.monitoring.warnings import RunMonitor
from mpt.training.plan import RunPlan
from mpt.training.plateau import PlateauWatcher
from mpt.training.samplers import EqualSplitter, ShareSampler, Splitter, StageSampler, WindowSampler
from mpt.training.setup.announce import maths_notes, started_event, users_code_notes
from mpt.training.setup.engine import EngineBuilder
from mpt.training.setup.host_model import HostModel
from mpt.training.setup.load import Loaded, Worker
from mpt.training.stage_inference import StageEvaluator
from mpt.training.state import TrainingState
from mpt.training.triggers import Triggers
from mpt.training.validation import Validator
from mpt.training.window_rule import WindowRule
from mpt.worker.context import Phase
from mpt.worker.memory_plan import streamed_indices

LOOKAHEAD = 2  # steps dealt ahead for each loader process, so that prefetching survives a changing split
COMPILED_SIZES = 8  # a compiled model is given no more than this many sizes of share


def build_trainer(worker: Worker, loaded: Loaded, host_model: HostModel, plan: RunPlan) -> Trainer:
    """Put the model where the plan says, build the loop's parts, and resume any checkpoint."""
    job, group, context, events = worker.job, worker.group, worker.context, worker.events
    config, order, total, own = job.config, loaded.order, loaded.total_steps, plan.workers[group.rank]
    precision = Precision(own.precision, worker.device, config.precision.fp32_ops)
    clock = clock_for(worker.device, own.slowdown, context.beat)
    schedule = build_schedule(config, order.steps_per_epoch, total)
    plateau = PlateauWatcher(config, total, loaded.data.val is not None, schedule, group, events)
    events.register_scalars(plan.scalars)
    with host_model.reading_weights():
        stage = _place_model(worker, loaded, host_model, plan)
        # Before any pipe or shared memory is opened, which forked loaders would otherwise hold open.
        loader = _build_loader(worker, loaded, plan)
        builder = EngineBuilder(worker, loaded, plan, precision, loader, clock, stage)
        model_state = builder.build_state()
    engine = builder.build_engine(model_state, schedule)
    if config.train.compile:
        on_gpus = not all(is_host(each.device) for each in plan.workers)
        in_buckets = on_gpus and group.size > 1 and not plan.local_steps
        events.send(*compile_model(loaded.model, config.train.compile, precision, group.rank, in_buckets))
    worker.release_memory()

    sampler = _build_sampler(worker, loaded, plan, model_state.divides_update)
    tokens, device = loaded.data.train.tokens_per_sample or 0, device_for(worker.device)
    metrics = MetricsRecorder(order.steps_per_epoch, tokens, group.size, model_state.base_lr, device, events)
    origin = loaded.built.origin | {"adapter_only": loaded.built.adapter_only}
    state = TrainingState(
        loaded.identity,
        origin,
        host_model.frozen_sha256,
        loaded.model,
        plan,
        engine,
        sampler,
        metrics,
        plateau,
    )
    if loaded.checkpoint:
        events.announce(*state.restore(loaded.checkpoint))
    speedup = SpeedupEstimate(config.distributed.policy, plan, model_state.divides_update)
    evaluator = _build_evaluator(worker, loaded, plan, precision, model_state.evaluates_in_fp32, stage)
    validator = Validator(
        config=config,
        model=loaded.model,
        task=loaded.data.task,
        source=loaded.data.val,
        evaluator=evaluator,
        engine=engine,
        loader=loader,
        share=order.batch_size if plan.cuts else -(-order.batch_size // group.size),
        moves_weights=plan.memory.sharding == "full" or plan.memory.offload == "frozen",
        folder=RunFolder(job.run_dir),
        group=group,
        context=context,
        events=events,
    )
    trainer = Trainer(
        engine=engine,
        sampler=sampler,
        triggers=Triggers(job, context, group.rank, order.steps_per_epoch, total),
        validator=validator,
        checkpoints=CheckpointManager(job, group, context, events, state.val_changes),
        plateau=plateau,
        state=state,
        metrics=metrics,
        monitor=RunMonitor(order, plan.policy == "el-che", plan.local_steps, speedup, events),
        split_warnings=SplitWarnings(plan, config.distributed.el_che, order.batch_size, loader),
        events=events,
        clock=clock,
        group=group,
        context=context,
        step=loaded.first_step,
        # A GPU worker copies the next step's batch during this one, even without loader processes.
        lookahead=max(max(LOOKAHEAD * w.loader_workers, not is_host(w.device)) for w in plan.workers),
        next_phase=Phase.EXEMPT if config.train.compile else Phase.WORKING,
        memory_limit=worker.memory_limit,
    )
    shares = trainer.next_round().samples if trainer.step < total else [0] * group.size
    events.announce(*maths_notes(config, loaded.model, plan))
    events.announce(*trainer.split_warnings.at_start(any(group.gather(loader.has_divided)), job.check))
    if group.rank == 0:
        events.send(*users_code_notes(config, loaded, plan))
    group.barrier()
    if group.rank == 0:
        # No note is written until here, so that a start that is refused or planned anew leaves none.
        events.open(EventWriter(RunFolder(job.run_dir).worker_events))
        events.send(started_event(worker, loaded, plan, shares, model_state.transport, origin))
        if not job.check:
            record_listed_files(RunFolder(job.run_dir), config, loaded.data.train.listed_files)
    events.flush()
    metrics.add_startup_seconds(time.time() - job.launched_at)
    return trainer


def _place_model(worker: Worker, loaded: Loaded, host_model: HostModel, plan: RunPlan) -> Stage | None:
    """Put on the device the frozen weights that this worker holds. A sharded state places its own."""
    model, own, path = loaded.model, plan.workers[worker.group.rank], loaded.data.task.fast_path
    kept, stage = worker.job.config.precision.fp32_modules, None
    if path and path.names != own.fast_path:
        path.use(map(Optimization, own.fast_path))
    if host_model.frozen:
        host_model.frozen.settle(own.precision)
    elif plan.cuts:
        cut = plan.cuts[own.rank]
        stage = Stage(model, cut, worker.device)
        stage.make_permanent()
        held = cut.held(model)
        move_to_device(model, worker.device, held)
        # Trainable weights go straight into the flat buffers.
        elsewhere = {each for each in model.parameters() if each.requires_grad or each not in held}
        FrozenWeights(model, worker.device, kept, elsewhere).settle(own.precision)
    elif plan.memory.offload == "frozen":
        blocks = blocks_of(model)
        streamed = [blocks[index] for index in streamed_indices(len(blocks), own.streamed_blocks)]
        stream_frozen(model, streamed, worker.device, own.precision, kept, worker.is_capped_cpu)
    if plan.channels_last:
        to_channels_last(model)
    worker.release_memory()
    return stage


def _build_loader(worker: Worker, loaded: Loaded, plan: RunPlan) -> MicroBatchLoader:
    rank, budget, forward = worker.group.rank, None, loaded.forward
    own = plan.workers[rank]
    if own.micro_batch_tokens:
        key, most = plan.pass_size_keys[rank], plan.memory.workers[rank].micro_batch_tokens
        joined, search = (
            Optimization.JOINED.value in own.fast_path,
            PassSizeSearch(key, most) if key else None,
        )
        budget = TokenBudget(loaded.data.train, own.micro_batch_tokens, joined, search)
    if plan.cuts:
        # A step's random draws, such as noise, must be the same on every stage.
        forward = replace(forward, rank=0)
    return MicroBatchLoader(forward, own.micro_batch_size, loaded.least_samples, own.loader_workers, budget)


def _build_evaluator(
    worker: Worker,
    loaded: Loaded,
    plan: RunPlan,
    precision: Precision,
    has_fp32_masters: bool,
    stage: Stage | None,
) -> Evaluator | StageEvaluator:
    """Validate in fp32 where the config asks for that, and the worker has all its weights in fp32."""
    config, streams = worker.job.config, plan.memory.offload == "frozen"
    frozen = (p for p in loaded.model.parameters() if not p.requires_grad and p.is_floating_point())
    if (
        config.precision.fp32_validation
        and has_fp32_masters
        and not any(streams or p.itemsize == 2 for p in frozen)
    ):
        precision = Precision("fp32", worker.device)
    parts = loaded.objective, precision, config.seed, worker.group, worker.context
    return StageEvaluator(*parts, stage, plan.stage_ranks[-1]) if stage else Evaluator(*parts, worker.events)


def _build_sampler(worker: Worker, loaded: Loaded, plan: RunPlan, divides_update: bool) -> ShareSampler:
    section, source, workers = worker.job.config.distributed, loaded.data.train, len(plan.workers)
    # A divided update waits for everybody first, so its time is no part of a worker's pace.
    busy = slice(Column.DATA, Column.OPTIMIZER if divides_update else Column.SYNC)
    costs = None
    if workers > 1 and plan.by_tokens:
        shared = all(Optimization.SHARED_PREFIXES.value in each.fast_path for each in plan.workers)
        costs = functools.partial(loaded.data.task.sample_costs, source, shared_prefixes=shared)
    parts = (
        loaded.order,
        _build_splitter(worker, loaded, plan),
        worker.group.rank,
        workers,
        busy,
        source.lengths,
    )
    if plan.cuts:
        return StageSampler(*parts)
    if plan.policy != "el-che":
        return ShareSampler(*parts, costs)
    can_hide = not plan.on_one_cpu_host or section.sync_delay > 0
    return WindowSampler(*parts, costs, WindowRule(section.el_che, workers, can_hide))


def _build_splitter(worker: Worker, loaded: Loaded, plan: RunPlan) -> Splitter:
    config, workers = worker.job.config, len(plan.workers)
    if plan.policy == "ddp" or workers == 1 or plan.cuts:
        return EqualSplitter(workers, loaded.least_samples)
    hint = config.distributed.el_che.speed_hint if plan.policy == "el-che" else None
    if hint and hint.slow_rank >= workers:
        raise InputError(
            f"distributed.el_che.speed_hint.slow_rank is {hint.slow_rank}, "
            f"and the ranks are 0 to {workers - 1}"
        )
    return BatchSplitter(
        workers,
        minimum=loaded.least_samples,
        quantum=max(1, loaded.order.batch_size // (COMPILED_SIZES * workers)) if config.train.compile else 1,
        fixed_seconds=plan.fixed_seconds,
        speed_hint=(hint.slow_rank, hint.ratio) if hint else None,
    )

"""The plan of a run, made from every worker's measurements by a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mpt.config import Config
from mpt.devices.kinds import is_host
from mpt.models.stages import Cut
from mpt.runs.events import WorkerPlan
from mpt.training.split_check import SplitEffects
from mpt.worker.memory_plan import MemoryPlan

CHANNELS_LAST_GAIN = 1.03


@dataclass(frozen=True)
class Measured:
    """What trial passes have shown of one worker."""

    worker: WorkerPlan  # what it would choose on its own
    requested: str  # precision
    launch: str  # the same for the workers of one launcher
    layout_seconds: tuple[float, float] | None = None  # of a pass as the model is, and in channels_last
    live_buffers: Sequence[str] = ()  # the buffers that a pass changes
    writes_weights: bool = False  # in its forward pass
    scalars: Sequence[str] = ()  # that its step logs
    by_tokens: bool = False  # its samples' lengths are known, and may decide its share
    fixed_seconds: float = 0.0  # the cost of a pass, whatever its samples
    pass_size_key: str | None = None  # to remember its pass size by, if real steps are to find one
    cut: Cut | None = None  # its stage of a pipeline
    split_effects: SplitEffects = field(default_factory=SplitEffects)  # rank 0 measures them


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """All that is decided before the first step. Every worker makes the same one."""

    memory: MemoryPlan
    workers: tuple[WorkerPlan, ...]  # by rank, as are the other tuples
    requested: tuple[str, ...]  # precisions
    fixed_seconds: tuple[float, ...]
    pass_size_keys: tuple[str | None, ...]
    cuts: tuple[Cut, ...]  # none without a pipeline
    stage_ranks: tuple[int, ...]  # a pipeline's ranks, from its first stage to its last
    scalars: tuple[str, ...]  # that the step logs
    policy: str  # the one in force
    local_steps: bool  # each worker steps on its own between syncs
    by_tokens: bool  # samples are dealt by their lengths
    on_one_cpu_host: bool  # so the workers may share memory
    channels_last: bool
    live_buffers: frozenset[str]
    writes_weights: bool
    replicas_drift: bool  # unlike devices round an update differently, and users' code may write weights
    split_effects: SplitEffects


def plan_run(
    config: Config, memory: MemoryPlan, measured: Sequence[Measured], saved_layout: bool | None
) -> RunPlan:
    """Make the plan. `saved_layout` is a checkpoint's choice of channels_last."""
    section = config.distributed
    no_windows = len(measured) == 1 or section.el_che.max_anchor == 0
    policy = "balanced" if section.policy == "el-che" and no_windows else section.policy
    workers = [_with_memory(each.worker, memory) for each in measured]
    if memory.sharding == "pipeline":
        workers = _taking_the_same_passes(workers)
    writes_weights = any(each.writes_weights for each in measured)
    unlike = len({each.hardware for each in workers}) > 1
    return RunPlan(
        memory=memory,
        workers=tuple(workers),
        requested=tuple(each.requested for each in measured),
        fixed_seconds=tuple(each.fixed_seconds for each in measured),
        pass_size_keys=tuple(each.pass_size_key for each in measured),
        cuts=tuple(each.cut for each in measured if each.cut),
        stage_ranks=tuple(sorted(range(len(workers)), key=lambda rank: memory.workers[rank].first_block)),
        scalars=tuple(dict.fromkeys(name for each in measured for name in each.scalars)),
        policy=policy,
        local_steps=policy == "el-che" and section.el_che.average == "weights",
        by_tokens=all(each.by_tokens for each in measured),
        on_one_cpu_host=all(is_host(each.device) for each in workers)
        and len({each.launch for each in measured}) == 1,
        channels_last=stays_whole(memory)
        and _channels_last(config.train.channels_last, measured, saved_layout),
        live_buffers=frozenset(name for each in measured for name in each.live_buffers),
        writes_weights=writes_weights,
        replicas_drift=unlike
        or not config.optimizer.is_flat
        or writes_weights
        or memory.sharding == "pipeline",
        split_effects=measured[0].split_effects,
    )


def stays_whole(memory: MemoryPlan) -> bool:
    """Return whether every worker holds the whole model, with all of its state."""
    return (memory.sharding, memory.offload) == ("none", "none")


def _taking_the_same_passes(stages: Sequence[WorkerPlan]) -> list[WorkerPlan]:
    """Give all stages the smallest pass of any, and the optimizations that passed on each."""
    samples = min(filter(None, (each.micro_batch_size for each in stages)), default=None)
    tokens = [each.micro_batch_tokens or 0 for each in stages]
    common = [name for name in stages[0].fast_path if all(name in each.fast_path for each in stages)]
    return [
        replace(each, micro_batch_size=samples, micro_batch_tokens=min(tokens) or None, fast_path=common)
        for each in stages
    ]


def _with_memory(worker: WorkerPlan, memory: MemoryPlan) -> WorkerPlan:
    own = memory.workers[worker.rank]
    return replace(
        worker,
        memory_limit_bytes=own.memory_bytes,
        planned_peak_bytes=own.peak_bytes if memory.traced else None,
        state_share=own.state_share,
        gradient_checkpointing=own.gradient_checkpointing,
        cast_model=own.cast_model,
        blocks=own.blocks,
        streamed_blocks=own.streamed_blocks,
    )


def _channels_last(wanted: bool | str, measured: Sequence[Measured], saved: bool | None) -> bool:
    """Return whether to convert. All workers share one layout, so it must be safe on each, and a gain."""
    if isinstance(wanted, bool):
        return wanted
    timings = [each.layout_seconds for each in measured if each.layout_seconds]
    if len(timings) < len(measured):
        return False
    before, after = (sum(1 / timing[layout] for timing in timings) for layout in (0, 1))
    return after > CHANNELS_LAST_GAIN * before if saved is None else saved

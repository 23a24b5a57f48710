"""Choose the arrangement with the shortest step, of those that fit in every worker's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mpt.config.sharding import MODES, Mode, mode_name
from mpt.memory.planner.arrangements import Arrangement, arrange
from mpt.memory.planner.budget import Budget, Budgets
from mpt.memory.planner.estimate import FP32, pass_bytes, state_bytes, tensor_bytes
from mpt.memory.planner.inputs import PlannedDevice, Workload
from mpt.memory.planner.step_time import (
    TIE_SECONDS,
    TIE_SHARE,
    Assignment,
    StepCost,
    all_reduce_bytes,
    link_seconds,
    pass_seconds,
    step_cost,
    sums_in_shared_memory,
)
from mpt.runs.units import duration, memory
from mpt.worker.memory_plan import MemoryPlan, Role, WorkerMemory

SLOWEST_LINK = 100e6  # bytes a second: gigabit Ethernet
# Of a step's compute. Stages stand idle about this long, so they cannot beat a sync that takes less.
CHEAP_SYNC_SHARE = 0.2

# After running out of memory, a worker is asked for clearly less. Failing that, for anything less.
RETREATS = (0.8, 1.0)


@dataclass(frozen=True)
class _Candidate:
    base: Role
    arrangement: Arrangement
    cost: StepCost

    @property
    def identity(self) -> tuple[object, ...]:
        return self.base.sharding, self.base.offload, *sorted(self.arrangement.workers)


def choose_plan(workload: Workload, devices: Sequence[PlannedDevice]) -> MemoryPlan | None:
    """Return the fastest plan that the workload allows, or None if none fits."""
    return next(iter(best_plans(workload, devices)), None)


def best_plans(workload: Workload, devices: Sequence[PlannedDevice]) -> list[MemoryPlan]:
    """Return the plan to take and its runner-up, or as many of the two as fit."""
    for retreat in RETREATS if any(device.failed for device in devices) else RETREATS[-1:]:
        budgets = _budgets(workload, devices, retreat)
        if candidates := list(_candidates(workload, budgets)):
            if workload.samples_interact:  # many small passes may change the result, so only to fit
                candidates = [each for each in candidates if each.base.sharding != "pipeline"] or candidates
            chosen = _preferred(candidates)
            others = [each for each in candidates if each.identity != chosen.identity]
            ranked = [chosen, *sorted(others, key=lambda each: each.cost.seconds)[:1]]
            return [_as_plan(budgets, each, candidates) for each in ranked]
    return []


def any_fits(workload: Workload, devices: Sequence[PlannedDevice]) -> bool:
    return any(_candidates(workload, _budgets(workload, devices)))


def needs_timing(workload: Workload, devices: Sequence[PlannedDevice]) -> bool:
    """Return whether the choice may depend on the speeds of the devices and of the link."""
    if len(workload.modes) == 1 and len(devices) == 1:
        return False
    return not (_has_room(workload, devices) and _sync_is_free(workload, devices))


def untraced_plan(workload: Workload, devices: Sequence[PlannedDevice]) -> MemoryPlan | None:
    """Return the plain plan, if the state takes under half of each device and the sync is cheap.

    Its peaks leave the activations out. A pass that does not fit is made smaller when it happens.
    """
    if not _has_room(workload, devices):
        return None
    if not (_sync_is_free(workload, devices) or _sync_is_cheap(workload, devices)):
        return None
    role = _plain_role(workload)
    workers = (
        WorkerMemory(
            memory_bytes=device.memory_bytes,
            peak_bytes=_state_alone(workload, device),
            gradient_checkpointing=role.gradient_checkpointing,
            cast_model=role.cast_model,
            blocks=len(workload.model.blocks),
        )
        for device in devices
    )
    return MemoryPlan(
        workers=tuple(workers), traced=False, step_bytes=all_reduce_bytes(workload, len(devices))
    )


def leanest_plan(workload: Workload, devices: Sequence[PlannedDevice]) -> MemoryPlan:
    """Return the arrangement in equal parts that comes nearest to fitting, without offload if it can."""
    modes = [mode for mode in workload.modes if mode[1] == "none"] or workload.modes
    plans = (_in_equal_parts(workload, devices, mode) for mode in (modes if len(devices) > 1 else modes[:1]))
    return min(plans, key=lambda plan: max(each.peak_bytes - each.memory_bytes for each in plan.workers))


def _plain_role(workload: Workload) -> Role:
    return Role(gradient_checkpointing=workload.gradient_checkpointing[0], cast_model=workload.cast_model[0])


def _state_alone(workload: Workload, device: PlannedDevice) -> int:
    both = (replace(device, half=half) for half in (False, True))
    return device.overhead_bytes + max(state_bytes(workload, d, _plain_role(workload)).device for d in both)


def _has_room(workload: Workload, devices: Sequence[PlannedDevice]) -> bool:
    return workload.modes[0] == ("none", "none") and all(
        not device.failed and 2 * _state_alone(workload, device) <= device.memory_bytes for device in devices
    )


def _sync_is_free(workload: Workload, devices: Sequence[PlannedDevice]) -> bool:
    """Return whether summing the gradients costs next to nothing, whatever the link."""
    tiny = all_reduce_bytes(workload, len(devices)) <= SLOWEST_LINK * TIE_SECONDS
    return tiny or workload.syncs_rarely or sums_in_shared_memory(workload, devices)


def _sync_is_cheap(workload: Workload, devices: Sequence[PlannedDevice]) -> bool:
    """Return whether, on this link, neither stages nor the fastest device alone could be faster."""
    role, size = _plain_role(workload), workload.as_longest(workload.batch_size)
    alone = [pass_seconds(workload, device, role, size) for device in devices]
    together = 1 / sum(1 / seconds for seconds in alone)
    sync = link_seconds(workload, devices, role, all_reduce_bytes(workload, len(devices)))
    return sync <= max(TIE_SECONDS, min(CHEAP_SYNC_SHARE * together, min(alone) - together))


def _in_equal_parts(workload: Workload, devices: Sequence[PlannedDevice], mode: Mode) -> MemoryPlan:
    (sharding, offload), count, total = mode, len(devices), len(workload.model.blocks)
    base = Role(
        sharding=sharding,
        offload=offload,
        keeps_gradients=sharding in ("none", "pipeline"),
        state_share=1.0 if sharding == "none" else 1 / count,
        blocks=total,
    )
    workers, start = [], 0
    for rank, device in enumerate(devices):
        role = base
        if sharding == "pipeline":
            first, later = min(start, total - 1), count - 1 - rank
            blocks = min(device.blocks or max(1, (total - first) // (later + 1)), total - first)
            role, start = replace(base, first_block=first, blocks=blocks, later_stages=later), first + blocks
        elif offload == "frozen" and device.can_stream:
            role = replace(base, streamed_blocks=total)
        workers.append(
            WorkerMemory(
                memory_bytes=device.memory_bytes,
                peak_bytes=_least_memory(workload, device, role),
                state_share=role.state_share,
                micro_batch_size=Budget.of(workload, device).smallest_pass,
                stage=rank if sharding == "pipeline" else 0,
                first_block=role.first_block,
                blocks=role.blocks,
                streamed_blocks=role.streamed_blocks,
            )
        )
    return MemoryPlan(
        workers=tuple(workers), sharding=sharding, offload=offload, keeps_gradients=base.keeps_gradients
    )


def _least_memory(workload: Workload, device: PlannedDevice, base: Role) -> int:
    """Return what a device needs for its leanest role in an arrangement, with its smallest pass."""
    budget = Budget.of(workload, device)
    needs = (tensor_bytes(workload, device, role, budget.smallest_pass) for role in budget.roles(base))
    return device.overhead_bytes + max(min(needs), device.built_bytes)


def _budgets(workload: Workload, devices: Sequence[PlannedDevice], retreat: float = 1.0) -> Budgets:
    return {index: Budget.of(workload, device, retreat) for index, device in enumerate(devices)}


def _candidates(workload: Workload, budgets: Budgets) -> Iterator[_Candidate]:
    """Yield the arrangements that fit: the simpler modes first, and in each mode the larger teams."""
    required = {index for index, budget in budgets.items() if not budget.device.optional}
    teams = _teams(budgets, required)
    for base in _bases(workload):
        for team in teams:
            found = arrange({index: budgets[index] for index in team}, base)
            if found.workers and required <= found.workers.keys():
                yield _Candidate(base, found, step_cost(workload, found.workers))


def _teams(budgets: Budgets, required: set[int]) -> list[tuple[int, ...]]:
    """Return the sets of devices that are worth pricing: the fastest few, the largest few, and each alone."""
    devices = {index: budget.device for index, budget in budgets.items() if index not in required}
    by_speed = sorted(devices, key=lambda index: (-devices[index].speeds.flops, -devices[index].memory_bytes))
    by_memory = sorted(by_speed, key=lambda index: -devices[index].memory_bytes)
    extras = [order[:count] for count in range(len(devices), -1, -1) for order in (by_speed, by_memory)]
    teams = (tuple(sorted([*required, *extra])) for extra in (*extras, *([index] for index in by_speed)))
    return sorted(filter(None, dict.fromkeys(teams)), key=len, reverse=True)


def _bases(workload: Workload) -> Iterator[Role]:
    for sharding, offload in sorted(workload.modes, key=MODES.index):
        base = Role(sharding=sharding, offload=offload, blocks=len(workload.model.blocks))
        if sharding != "full":
            yield base
        if sharding in ("optimizer", "full"):
            yield replace(base, keeps_gradients=False)


def _preferred(candidates: Sequence[_Candidate]) -> _Candidate:
    """Return the first that ties with the fastest, and is no slower than one device alone."""
    seconds = [(each.cost.seconds, len(each.arrangement.workers)) for each in candidates]
    limit = min([min(seconds)[0] * (1 + TIE_SHARE), *(time for time, workers in seconds if workers == 1)])
    return next(each for each in candidates if each.cost.seconds <= limit + TIE_SECONDS)


def _as_plan(budgets: Budgets, chosen: _Candidate, candidates: Sequence[_Candidate]) -> MemoryPlan:
    workers = chosen.arrangement.workers
    return MemoryPlan(
        workers=tuple(
            _used(budget, workers[index], len(workers))
            if index in workers
            else _left_out(budget, chosen, [each for each in candidates if index in each.arrangement.workers])
            for index, budget in budgets.items()
        ),
        sharding=chosen.base.sharding,
        offload=chosen.base.offload,
        keeps_gradients=chosen.base.keeps_gradients,
        owners=chosen.arrangement.owners,
        host_bytes=sum(state_bytes(budgets[i].workload, w.device, w.role).host for i, w in workers.items()),
        step_bytes=chosen.cost.link_bytes,
        step_seconds=chosen.cost.seconds,
    )


def _expected_bytes(workload: Workload, worker: Assignment, alone: bool) -> int:
    """Return the peak of a worker's tensors on its expected share. Room is kept for any share."""
    device, role, size, passes = worker
    if passes > 1:
        return tensor_bytes(workload, device, role, size)
    if role.sharding == "none" and alone:
        # With no buffer to sum in, the gradients of a step's only pass grow as its activations are freed.
        overlap = min(FP32 * workload.model.whole.trainable, pass_bytes(workload, device, role, size))
        return tensor_bytes(workload, device, role, size) - overlap
    # Whole gradients are kept only between passes.
    return min(
        tensor_bytes(workload, device, each, size) for each in (role, replace(role, keeps_gradients=False))
    )


def _used(budget: Budget, worker: Assignment, team: int) -> WorkerMemory:
    workload, device, role = budget.workload, budget.device, worker.role
    if role.sharding == "pipeline":  # all stages take the same passes
        size = limit = least = round(worker.pass_size)
    else:
        largest, least = budget.largest_pass(role), budget.smallest_pass
        limit = largest if largest < workload.batch_size else 0
        size = device.micro_batch_size or limit
    # fp32 at most doubles a pass, which spares a trace of its own.
    in_fp32 = state_bytes(workload, replace(device, half=False), role).device
    in_fp32 += 2 * pass_bytes(workload, device, role, least)
    expected = max(_expected_bytes(workload, worker, team == 1), device.built_bytes)
    return WorkerMemory(
        memory_bytes=device.memory_bytes,
        peak_bytes=device.overhead_bytes + expected,
        state_share=role.state_share,
        micro_batch_size=size or None,
        micro_batch_tokens=limit * workload.lengths.longest if limit and workload.lengths else None,
        gradient_checkpointing=role.gradient_checkpointing,
        cast_model=role.cast_model,
        stage=team - 1 - role.later_stages if role.sharding == "pipeline" else 0,
        first_block=role.first_block,
        blocks=role.blocks,
        streamed_blocks=role.streamed_blocks,
        needs_half=device.half and in_fp32 > budget.tensors,
    )


def _left_out(budget: Budget, chosen: _Candidate, with_it: Sequence[_Candidate]) -> WorkerMemory:
    workload, device = budget.workload, budget.device
    if with_it:
        best = min(with_it, key=lambda each: each.cost.seconds)
        effect = "slow the run" if best.cost.seconds > chosen.cost.seconds else "hardly speed the run up"
        name = mode_name((best.base.sharding, best.base.offload))
        reason = (
            f"it would {effect}. A step takes about {duration(chosen.cost.seconds)} without it, and "
            f"{duration(best.cost.seconds)} with it, under {name}"
        )
    elif device.failed:
        reason = "it ran out of memory, and no arrangement asks less of it"
    else:
        team = len(chosen.arrangement.workers) + 1
        share = {"optimizer": 0, "full": 1 / team}.get(chosen.base.sharding, 1)
        needed = _least_memory(workload, device, replace(chosen.base, state_share=share, blocks=1))
        reason = (
            f"its part would take {memory(needed)}, which leaves no room in {memory(device.memory_bytes)}"
        )
    return WorkerMemory(
        memory_bytes=device.memory_bytes, peak_bytes=0, used=False, state_share=0, reason=reason
    )

"""Choose the fastest arrangement that fits in every worker's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mpt.config.sharding import Offload, Sharding
from mpt.memory.planner.arrangements import Budgets, Roles, arrange, samples_by_speed
from mpt.memory.planner.budget import CHECKPOINTING_SPEED, Budget
from mpt.memory.planner.estimate import FP32, pass_bytes, state_bytes, tensor_bytes
from mpt.memory.planner.inputs import Device, Workload
from mpt.runs.units import memory
from mpt.worker.memory_plan import MemoryPlan, Role, WorkerMemory

# Assumed speeds, against unsharded training. They only rank the arrangements.
SPEEDS = {
    ("none", "none"): 1.0,
    ("optimizer", "none"): 0.9,
    ("optimizer", "optimizer"): 0.6,
    ("full", "none"): 0.5,
    ("full", "weights"): 0.25,
}
ACCUMULATING_SPEED = 0.97  # of a worker that takes its share in several passes
REDUCING_EVERY_PASS_SPEED = 0.8

# After running out of memory, a worker is asked for clearly less. Failing that, for anything less.
RETREATS = (0.8, 1.0)


@dataclass(frozen=True)
class _Candidate:
    base: Role
    roles: Roles
    owners: tuple[int, ...]
    speed: float


def choose_plan(workload: Workload, devices: Sequence[Device]) -> MemoryPlan | None:
    """The fastest plan that the workload allows, or None if none fits."""
    for retreat in RETREATS if any(device.failed for device in devices) else RETREATS[-1:]:
        budgets = {index: Budget.of(workload, device, retreat) for index, device in enumerate(devices)}
        if best := _fastest(workload, budgets):
            return _as_plan(budgets, best)
    return None


def untraced_plan(workload: Workload, devices: Sequence[Device]) -> MemoryPlan | None:
    """The plain plan, where the state takes under half of each device and activations need no tracing.

    Its peaks leave the activations out. A pass that does not fit is made smaller when it happens.
    """
    if workload.modes[0] != ("none", "none") or any(device.failed for device in devices):
        return None
    role = Role(gradient_checkpointing=workload.gradient_checkpointing[0], cast_model=workload.cast_model[0])
    workers = []
    for device in devices:
        needs = [state_bytes(workload, replace(device, half=half), role).device for half in (False, True)]
        peak = device.overhead_bytes + max(needs)
        if 2 * peak > device.memory_bytes:
            return None
        workers.append(
            WorkerMemory(
                memory_bytes=device.memory_bytes,
                peak_bytes=peak,
                gradient_checkpointing=role.gradient_checkpointing,
                cast_model=role.cast_model,
            )
        )
    return MemoryPlan(workers=tuple(workers), traced=False)


def leanest_plan(workload: Workload, devices: Sequence[Device]) -> MemoryPlan:
    """The arrangement in equal parts that comes nearest to fitting, without offload if there is one."""
    modes = [mode for mode in workload.modes if mode[1] == "none"] or workload.modes
    plans = (_in_equal_parts(workload, devices, *mode) for mode in (modes if len(devices) > 1 else modes[:1]))
    return min(plans, key=lambda plan: max(each.peak_bytes - each.memory_bytes for each in plan.workers))


def _in_equal_parts(
    workload: Workload, devices: Sequence[Device], sharding: Sharding, offload: Offload
) -> MemoryPlan:
    share = 1.0 if sharding == "none" else 1 / len(devices)
    base = Role(sharding=sharding, offload=offload, keeps_gradients=sharding == "none", state_share=share)
    workers = (
        WorkerMemory(
            memory_bytes=each.memory_bytes,
            peak_bytes=_least_memory(workload, each, base),
            state_share=share,
            micro_batch_size=Budget.of(workload, each).smallest_pass,
        )
        for each in devices
    )
    return MemoryPlan(
        workers=tuple(workers), sharding=sharding, offload=offload, keeps_gradients=base.keeps_gradients
    )


def _least_memory(workload: Workload, device: Device, base: Role) -> int:
    """The bytes that a device needs for its leanest role in an arrangement, with its smallest pass."""
    budget = Budget.of(workload, device)
    needs = (tensor_bytes(workload, device, role, budget.smallest_pass) for role in budget.roles(base))
    return device.overhead_bytes + max(min(needs), device.built_bytes)


def _fastest(workload: Workload, budgets: Budgets) -> _Candidate | None:
    required = {index for index, budget in budgets.items() if not budget.device.optional}
    all_at_full_speed = sum(budget.device.speed for budget in budgets.values())
    best = None
    for base in _bases(workload):
        if best and best.speed >= all_at_full_speed * SPEEDS[base.sharding, base.offload]:
            break
        roles, owners = arrange(budgets, base)
        if roles and required <= roles.keys():
            speed = _speed(budgets, base, roles)
            if best is None or speed > best.speed:
                best = _Candidate(base, roles, owners, speed)
    return best


def _bases(workload: Workload) -> Iterator[Role]:
    for sharding, offload in sorted(set(workload.modes) & set(SPEEDS), key=lambda mode: -SPEEDS[mode]):
        if sharding != "full":
            yield Role(sharding=sharding, offload=offload, keeps_gradients=True)
        if sharding != "none":
            yield Role(sharding=sharding, offload=offload, keeps_gradients=False)


def _speed(budgets: Budgets, base: Role, roles: Roles) -> float:
    """The expected samples a second, in units of a device of speed 1 training alone."""
    samples = samples_by_speed(budgets, roles)
    accumulating = {i for i, role in roles.items() if _accumulates(budgets[i], role, samples[i])}
    speed = sum(
        budgets[index].device.speed
        * (CHECKPOINTING_SPEED if role.gradient_checkpointing else 1)
        * (ACCUMULATING_SPEED if index in accumulating else 1)
        for index, role in roles.items()
    )
    if accumulating and base.sharding == "optimizer" and not base.keeps_gradients:
        speed *= REDUCING_EVERY_PASS_SPEED
    return speed * SPEEDS[base.sharding, base.offload]


def _accumulates(budget: Budget, role: Role, samples: int) -> bool:
    """Whether a share of `samples` is expected to take several passes."""
    lengths = budget.workload.lengths
    return (
        _pass_size(budget, role, samples)
        < samples * (lengths.mean / lengths.longest if lengths else 1) - 1e-6
    )


def _pass_size(budget: Budget, role: Role, samples: int) -> float:
    return min(budget.in_one_pass(samples), budget.largest_pass(role))


def _as_plan(budgets: Budgets, chosen: _Candidate) -> MemoryPlan:
    samples = samples_by_speed(budgets, chosen.roles)
    return MemoryPlan(
        workers=tuple(
            _used(budget, chosen.roles[index], samples[index], len(samples) == 1)
            if index in chosen.roles
            else _left_out(budgets, index, chosen)
            for index, budget in budgets.items()
        ),
        sharding=chosen.base.sharding,
        offload=chosen.base.offload,
        keeps_gradients=chosen.base.keeps_gradients,
        owners=chosen.owners,
        host_bytes=sum(
            state_bytes(budgets[index].workload, budgets[index].device, role).host
            for index, role in chosen.roles.items()
        ),
    )


def _expected_bytes(budget: Budget, role: Role, samples: int, alone: bool) -> int:
    """The peak of a worker's tensors on its expected share. Room is kept for any share, so for more."""
    workload, device, size = budget.workload, budget.device, _pass_size(budget, role, samples)
    if _accumulates(budget, role, samples):
        return tensor_bytes(workload, device, role, size)
    if role.sharding == "none" and alone:
        # With no buffer to sum in, the gradients of a step's only pass grow as its activations are freed.
        overlap = min(FP32 * workload.model.whole.trainable, pass_bytes(workload, device, role, size))
        return tensor_bytes(workload, device, role, size) - overlap
    # Whole gradients are kept only between passes.
    return min(
        tensor_bytes(workload, device, each, size) for each in (role, replace(role, keeps_gradients=False))
    )


def _used(budget: Budget, role: Role, samples: int, alone: bool) -> WorkerMemory:
    workload, device, largest = budget.workload, budget.device, budget.largest_pass(role)
    limit = largest if largest < workload.batch_size else None
    # fp32 at most doubles a pass, which spares a trace of its own.
    in_fp32 = state_bytes(workload, replace(device, half=False), role).device
    in_fp32 += 2 * pass_bytes(workload, device, role, budget.smallest_pass)
    expected = max(_expected_bytes(budget, role, samples, alone), device.built_bytes)
    return WorkerMemory(
        memory_bytes=device.memory_bytes,
        peak_bytes=device.overhead_bytes + expected,
        state_share=role.state_share,
        micro_batch_size=device.micro_batch_size or limit,
        micro_batch_tokens=limit * workload.lengths.longest if limit and workload.lengths else None,
        gradient_checkpointing=role.gradient_checkpointing,
        cast_model=role.cast_model,
        needs_half=device.half and in_fp32 > budget.tensors,
    )


def _left_out(budgets: Budgets, index: int, chosen: _Candidate) -> WorkerMemory:
    workload, device = budgets[index].workload, budgets[index].device
    slower = next((base for base in _bases(workload) if index in arrange(budgets, base).roles), None)
    if slower is not None:
        offload = f" and offload: {slower.offload}" if slower.offload != "none" else ""
        reason = (
            f"it fits only with sharding: {slower.sharding}{offload}, "
            "which would slow the others by more than it adds"
        )
    elif device.failed:
        reason = "it ran out of memory, and no arrangement asks less of it"
    else:
        share = {"none": 1, "optimizer": 0, "full": 1 / (len(chosen.roles) + 1)}[chosen.base.sharding]
        needed = _least_memory(workload, device, replace(chosen.base, state_share=share))
        reason = (
            f"its part would take {memory(needed)}, which leaves no room in {memory(device.memory_bytes)}"
        )
    return WorkerMemory(
        memory_bytes=device.memory_bytes, peak_bytes=0, used=False, state_share=0, reason=reason
    )

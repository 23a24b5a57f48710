"""Each way to hold the model, fitted to the devices: who takes part, and in what role.

Every function here takes all the devices that can take part, so a further device never makes one fail.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from mpt.memory.budget import Budget
from mpt.memory.estimate import state_bytes
from mpt.memory.inputs import Role

Budgets = Mapping[int, Budget]  # by the device's place in the list
Roles = dict[int, Role]  # for the devices that take part; empty if the arrangement does not fit


def arrange(budgets: Budgets, base: Role) -> Roles:
    """Fit the sharding and offload that `base` names."""
    if base.sharding == "none":
        return _each_alone(budgets, base)
    if base.sharding == "full":
        return _even_shards(budgets, base)
    return _shares_by_memory(budgets, base) if base.offload == "none" else _shares_by_host(budgets, base)


def samples_by_speed(budgets: Budgets, members: Iterable[int]) -> dict[int, int]:
    """How many samples of a batch each member is expected to take."""
    speeds = {index: budgets[index].device.speed for index in members}
    total = sum(speeds.values())
    return {
        index: max(
            budgets[index].workload.min_micro_batch_size,
            math.ceil(round(budgets[index].workload.batch_size * speed / total, 6)),
        )
        for index, speed in speeds.items()
    }


def _each_alone(budgets: Budgets, base: Role) -> Roles:
    return {index: role for index, budget in budgets.items() if (role := budget.fastest_role(base))}


def _even_shards(budgets: Budgets, base: Role) -> Roles:
    """Drop whoever cannot hold an equal shard. That makes the others' larger, so try again."""
    members = dict(budgets)
    while members:
        roles = _each_alone(members, replace(base, state_share=1 / len(members)))
        full = _overfull_hosts(members, roles)
        roles = {index: role for index, role in roles.items() if members[index].device.host not in full}
        if len(roles) == len(members):
            return roles
        members = {index: members[index] for index in roles}
    return {}


def _shares_by_host(budgets: Budgets, base: Role) -> Roles:
    """Offloaded state is dealt by the hosts' memory, and evenly within a host."""
    if any(budget.device.is_cpu for budget in budgets.values()):
        roles = _shares_by_memory(budgets, base)
    else:
        roles = _each_alone(budgets, base)
        counts = Counter(budgets[index].device.host for index in roles)
        room = {i: max(1, budgets[i].host_bytes) / counts[budgets[i].device.host] for i in roles}
        roles = {i: replace(role, state_share=room[i] / sum(room.values())) for i, role in roles.items()}
    return {} if _overfull_hosts(budgets, roles) else roles


def _overfull_hosts(budgets: Budgets, roles: Roles) -> set[str]:
    held = Counter[str]()
    for index, role in roles.items():
        budget = budgets[index]
        held[budget.device.host] += state_bytes(budget.workload, budget.device, role).host
    return {each.device.host for each in budgets.values() if held[each.device.host] > each.host_bytes}


def _shares_by_memory(budgets: Budgets, base: Role) -> Roles:
    """Deal the optimizer's state by the room that each worker has left beside its weights and passes."""
    empty = replace(base, state_share=0)
    members = {index: budget for index, budget in budgets.items() if budget.fastest_role(empty)}
    picks: list[Callable[[Budget, Role], Role | None]] = [Budget.fastest_role, _roomiest_fast, _roomiest]
    for pick in picks:
        roles = {index: pick(budget, empty) or empty for index, budget in members.items()}
        if shares := _deal(members, roles):
            return {
                index: members[index].fastest_role(replace(base, state_share=share)) or roles[index]
                for index, share in shares.items()
            }
    return {}


def _roomiest(budget: Budget, empty: Role, roles: list[Role] | None = None) -> Role | None:
    fitting = filter(budget.fits, roles or budget.roles(empty))
    return max(fitting, key=lambda role: budget.capacity(role, budget.smallest_pass), default=None)


def _roomiest_fast(budget: Budget, empty: Role) -> Role | None:
    """The most room without recomputing activations, if any such role fits."""
    fast = [role for role in budget.roles(empty) if not role.gradient_checkpointing]
    return _roomiest(budget, empty, fast) or _roomiest(budget, empty)


def _deal(members: Budgets, roles: Roles) -> dict[int, float]:
    """Keep room for each worker's whole share of the batch in one pass, or for as much of it as can be."""
    passes = samples_by_speed(members, members)
    while True:
        passes = {index: max(size, members[index].smallest_pass) for index, size in passes.items()}
        room = {i: max(0.0, members[i].capacity(roles[i], size)) for i, size in passes.items()}
        # A few bytes over 1, so that rounding never tips a worker over its budget.
        if (total := sum(room.values())) >= 1 + 1e-6:
            return {index: each / total for index, each in room.items()}
        if all(size == members[index].smallest_pass for index, size in passes.items()):
            return {}
        passes = {index: size // 2 for index, size in passes.items()}

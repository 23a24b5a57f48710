"""Each way to hold the model, fitted to the devices: who takes part, and in what role.

Every function here takes all the devices that can take part, so a further device never makes one fail.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from mpt.memory.planner.budget import Budget
from mpt.memory.planner.estimate import state_bytes
from mpt.memory.planner.ownership import assign_owners, owned_shares
from mpt.worker.memory_plan import Role

Budgets = Mapping[int, Budget]  # by the device's place in the list
Roles = dict[int, Role]  # for the devices that take part


class Arrangement(NamedTuple):
    roles: Roles  # empty if it does not fit
    owners: tuple[int, ...] = ()  # of each trainable tensor, under sharding: optimizer


def arrange(budgets: Budgets, base: Role) -> Arrangement:
    """Fit the sharding and offload that `base` names."""
    if base.sharding == "none":
        return Arrangement(_each_alone(budgets, base))
    if base.sharding == "full":
        return Arrangement(_even_shards(budgets, base))
    # A CPU worker's host memory is its own.
    on_devices = base.offload == "none" or any(budget.device.is_cpu for budget in budgets.values())
    found = (_shares_by_memory if on_devices else _shares_by_host)(budgets, base)
    return Arrangement({}) if _overfull_hosts(budgets, found.roles) else found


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
        if len(roles) == len(members):
            # A host holds a shard for each of its workers, so it may have room for fewer of them.
            for host in _overfull_hosts(members, roles):
                here = {index: each.device for index, each in members.items() if each.device.host == host}
                del roles[min(here, key=lambda index: (not here[index].optional, here[index].memory_bytes))]
        if len(roles) == len(members):
            return roles
        members = {index: members[index] for index in roles}
    return {}


def _shares_by_host(budgets: Budgets, base: Role) -> Arrangement:
    """Offloaded state is dealt by the hosts' memory, and evenly within a host."""
    if not (roles := _each_alone(budgets, base)):
        return Arrangement({})
    counts = Counter(budgets[index].device.host for index in roles)
    room = {i: max(1, budgets[i].host_bytes) / counts[budgets[i].device.host] for i in roles}
    return _owning(budgets, roles, {index: each / sum(room.values()) for index, each in room.items()})


def _owning(budgets: Budgets, roles: Roles, shares: Mapping[int, float]) -> Arrangement:
    """The roles with the shares that whole tensors come to."""
    sizes, workers = next(iter(budgets.values())).workload.model.tensors, max(roles) + 1
    owners = assign_owners(sizes, [shares.get(index, 0) for index in range(workers)])
    owned = owned_shares(sizes, owners, workers)
    return Arrangement({i: replace(role, state_share=owned[i]) for i, role in roles.items()}, owners)


def _overfull_hosts(budgets: Budgets, roles: Roles) -> set[str]:
    held = Counter[str]()
    for index, role in roles.items():
        budget = budgets[index]
        held[budget.device.host] += state_bytes(budget.workload, budget.device, role).host
    return {each.device.host for each in budgets.values() if held[each.device.host] > each.host_bytes}


def _shares_by_memory(budgets: Budgets, base: Role) -> Arrangement:
    """Deal the optimizer's state by the room that each worker has left beside its weights and passes."""
    empty = replace(base, state_share=0)
    members = {index: budget for index, budget in budgets.items() if budget.fastest_role(empty)}
    picks: list[Callable[[Budget, Role], Role | None]] = [Budget.fastest_role, _roomiest_fast, _roomiest]
    for pick in picks:
        roles = {index: pick(budget, empty) or empty for index, budget in members.items()}
        if dealt := _deal(members, roles):
            fastest = {
                index: members[index].fastest_role(role) or role for index, role in dealt.roles.items()
            }
            return Arrangement(fastest, dealt.owners)
    return Arrangement({})


def _roomiest(budget: Budget, empty: Role, roles: list[Role] | None = None) -> Role | None:
    fitting = filter(budget.fits, roles or budget.roles(empty))
    return max(fitting, key=lambda role: budget.capacity(role, budget.smallest_pass), default=None)


def _roomiest_fast(budget: Budget, empty: Role) -> Role | None:
    """The most room without recomputing activations, if any such role fits."""
    fast = [role for role in budget.roles(empty) if not role.gradient_checkpointing]
    return _roomiest(budget, empty, fast) or _roomiest(budget, empty)


def _deal(members: Budgets, roles: Roles) -> Arrangement | None:
    """Keep room for each worker's whole share of the batch in one pass, or for as much of it as can be."""
    passes = {i: math.ceil(members[i].in_one_pass(n)) for i, n in samples_by_speed(members, members).items()}
    while True:
        passes = {index: max(size, members[index].smallest_pass) for index, size in passes.items()}
        room = {i: max(0.0, members[i].capacity(roles[i], size)) for i, size in passes.items()}
        if (total := sum(room.values())) >= 1:
            # Filling the roomiest first is less even, but packs large tensors more surely.
            for shares in ({index: each / total for index, each in room.items()}, room):
                dealt = _owning(members, roles, shares)
                if all(role.state_share <= room[index] for index, role in dealt.roles.items()):
                    return dealt
        if all(size == members[index].smallest_pass for index, size in passes.items()):
            return None
        passes = {index: size // 2 for index, size in passes.items()}

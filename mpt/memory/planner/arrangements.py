"""Each way to hold the model, fitted to the devices: who takes part, and in what role.

Every function here takes all the devices that can take part, so a further device never makes one fail.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mpt.memory.planner.budget import Budget, Budgets, Roles
from mpt.memory.planner.estimate import state_bytes
from mpt.memory.planner.stages import cut_stages
from mpt.memory.planner.step_time import TIE_SHARE, Assignment, pass_seconds
from mpt.worker.memory_plan import Role


class Arrangement(NamedTuple):
    workers: dict[int, Assignment]  # empty if it does not fit
    owners: tuple[int, ...] = ()  # of each trainable tensor, under sharding: optimizer


class _Dealt(NamedTuple):
    roles: Roles
    owners: tuple[int, ...] = ()


def arrange(budgets: Budgets, base: Role) -> Arrangement:
    """Fit the sharding and offload that `base` names."""
    if base.sharding == "pipeline":
        return Arrangement(cut_stages(budgets))
    roles, owners = _sharing_the_batch(budgets, base)
    workers = {}
    for index, samples in _samples_by_speed(budgets, roles).items():
        budget, role = budgets[index], roles[index]
        size = min(budget.in_one_pass(samples), budget.largest_pass(role))
        workers[index] = Assignment(budget.device, role, size, budget.workload.passes(samples, size))
    return Arrangement(workers, owners)


def _sharing_the_batch(budgets: Budgets, base: Role) -> _Dealt:
    if base.sharding == "none":
        return _Dealt((_streaming if base.offload == "frozen" else _each_alone)(budgets, base))
    if base.sharding == "full":
        return _Dealt(_even_shards(budgets, base))
    # A CPU worker's host memory is its own.
    on_devices = base.offload == "none" or any(budget.device.is_cpu for budget in budgets.values())
    found = (_shares_by_memory if on_devices else _shares_by_host)(budgets, base)
    return _Dealt({}) if _overfull_hosts(budgets, found.roles) else found


def _samples_by_speed(budgets: Budgets, members: Iterable[int]) -> dict[int, int]:
    """Return how many samples of a batch each member is expected to take."""
    speeds = {i: 1 if budgets[i].workload.equal_shares else budgets[i].device.speeds.flops for i in members}
    total = sum(speeds.values())
    return {
        index: max(
            budgets[index].workload.min_micro_batch_size,
            math.ceil(round(budgets[index].workload.batch_size * speed / total, 6)),
        )
        for index, speed in speeds.items()
    }


def _streaming(budgets: Budgets, base: Role) -> Roles:
    """Give each worker its fastest way to stream, or its leanest if its host has no room for that."""
    shares = _samples_by_speed(budgets, budgets)
    ways = {
        i: found for i, each in budgets.items() if (found := list(_ways_to_stream(each, base, shares[i])))
    }
    limits = {index: min(time for _, time in found) * (1 + TIE_SHARE) for index, found in ways.items()}
    roles = {i: next(role for role, time in found if time <= limits[i]) for i, found in ways.items()}
    crowded = _overfull_hosts(budgets, roles)
    roles |= {index: found[0][0] for index, found in ways.items() if budgets[index].device.host in crowded}
    while crowded := _overfull_hosts(budgets, roles):
        here = [i for i, role in roles.items() if budgets[i].device.host in crowded and role.streamed_blocks]
        del roles[max(here, key=lambda index: (budgets[index].device.optional, roles[index].streamed_blocks))]
    # With nothing streamed, this is the plain arrangement under another name.
    is_plain = not any(role.streamed_blocks for role in roles.values())
    return {} if is_plain and ("none", "none") in next(iter(budgets.values())).workload.modes else roles


def _ways_to_stream(budget: Budget, base: Role, share: int) -> Iterator[tuple[Role, float]]:
    """Yield roles with their seconds for a sample, leanest for the host first.

    A larger pass needs more blocks streamed, but has more compute to hide their uploads behind.
    """
    workload, device, size = budget.workload, budget.device, budget.smallest_pass
    total = len(workload.model.blocks)
    if not (least := min(device.least_streamed, total)) and (resident := budget.fastest_role(base)):
        yield resident, 0.0
        return
    for streamed in range(max(1, least), total + 1 if device.can_stream else 0):
        (role,) = budget.roles(replace(base, streamed_blocks=streamed))
        if budget.spare(role, size) >= 0:
            largest, wanted = budget.largest_pass(role), budget.in_one_pass(share)
            yield role, pass_seconds(workload, device, role, min(largest, wanted)) / min(largest, wanted)
            if largest >= wanted:
                return
            size = largest + 1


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


def _shares_by_host(budgets: Budgets, base: Role) -> _Dealt:
    """Deal offloaded state by the hosts' memory, and evenly within a host."""
    if not (roles := _each_alone(budgets, base)):
        return _Dealt({})
    counts = Counter(budgets[index].device.host for index in roles)
    room = {i: max(1, budgets[i].host_bytes) / counts[budgets[i].device.host] for i in roles}
    return _owning(budgets, roles, {index: each / sum(room.values()) for index, each in room.items()})


def _owning(budgets: Budgets, roles: Roles, shares: Mapping[int, float]) -> _Dealt:
    """Return the roles with the shares that whole tensors come to."""
    sizes, workers = next(iter(budgets.values())).workload.model.tensors, max(roles) + 1
    owners = _assign_owners(sizes, [shares.get(index, 0) for index in range(workers)])
    owned = _owned_shares(sizes, owners, workers)
    return _Dealt({i: replace(role, state_share=owned[i]) for i, role in roles.items()}, owners)


def _overfull_hosts(budgets: Budgets, roles: Roles) -> set[str]:
    held = Counter[str]()
    for index, role in roles.items():
        budget = budgets[index]
        held[budget.device.host] += state_bytes(budget.workload, budget.device, role).host
    return {each.device.host for each in budgets.values() if held[each.device.host] > each.host_bytes}


def _shares_by_memory(budgets: Budgets, base: Role) -> _Dealt:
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
            return _Dealt(fastest, dealt.owners)
    return _Dealt({})


def _roomiest(budget: Budget, empty: Role, roles: list[Role] | None = None) -> Role | None:
    fitting = filter(budget.fits, roles or budget.roles(empty))
    return max(fitting, key=lambda role: budget.capacity(role, budget.smallest_pass), default=None)


def _roomiest_fast(budget: Budget, empty: Role) -> Role | None:
    """Return the role with most room without recomputing activations, if any such role fits."""
    fast = [role for role in budget.roles(empty) if not role.gradient_checkpointing]
    return _roomiest(budget, empty, fast) or _roomiest(budget, empty)


def _deal(members: Budgets, roles: Roles) -> _Dealt | None:
    """Keep room for each worker's whole share of the batch in one pass, or for as much of it as can be."""
    passes = {i: math.ceil(members[i].in_one_pass(n)) for i, n in _samples_by_speed(members, members).items()}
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


def _assign_owners(sizes: Sequence[int], shares: Sequence[float]) -> tuple[int, ...]:
    """Return the owner of each tensor, as an index into `shares`, which are fractions of all elements.

    The largest tensor goes first, each to the worker with most of its share unfilled. A share of 0 gets
    nothing. The shares may add up to more than 1.
    """
    total, owners = sum(sizes), [0] * len(sizes)
    unfilled = {worker: share * total for worker, share in enumerate(shares) if share > 0}
    for tensor in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        owners[tensor] = max(unfilled, key=unfilled.__getitem__)
        unfilled[owners[tensor]] -= sizes[tensor]
    return tuple(owners)


def _owned_shares(sizes: Sequence[int], owners: Sequence[int], workers: int) -> list[float]:
    """Return the fraction of all elements that each worker owns."""
    owned = [0] * workers
    for size, owner in zip(sizes, owners, strict=True):
        owned[owner] += size
    return [each / max(1, sum(owned)) for each in owned]

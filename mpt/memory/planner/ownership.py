"""Dealing whole tensors to the workers that will own their master weights and optimizer state."""

from collections.abc import Sequence


def assign_owners(sizes: Sequence[int], shares: Sequence[float]) -> tuple[int, ...]:
    """The owner of each tensor, as an index into `shares`, which are fractions of all elements.

    The largest tensor goes first, each to the worker with most of its share unfilled. A share of 0 gets
    nothing. The shares may add up to more than 1.
    """
    total, owners = sum(sizes), [0] * len(sizes)
    unfilled = {worker: share * total for worker, share in enumerate(shares) if share > 0}
    for tensor in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        owners[tensor] = max(unfilled, key=unfilled.__getitem__)
        unfilled[owners[tensor]] -= sizes[tensor]
    return tuple(owners)


def owned_shares(sizes: Sequence[int], owners: Sequence[int], workers: int) -> list[float]:
    """The fraction of all elements that each worker owns."""
    owned = [0] * workers
    for size, owner in zip(sizes, owners, strict=True):
        owned[owner] += size
    return [each / max(1, sum(owned)) for each in owned]

"""Turning shares into whole numbers that sum exactly."""

import math
from collections.abc import Sequence


def split_batch(shares: Sequence[float], size: int, minimum: int = 1) -> list[int]:
    """Cut `size` samples in proportion to `shares`, which need not sum to 1.

    A share of 0 gets nothing and every other gets at least `minimum`. Where `size` is too small for
    that, the smallest shares get nothing; a batch under `minimum` goes whole to the largest.
    """
    if size < 0 or minimum < 0:
        raise ValueError(f"size and minimum must not be negative, got {size} and {minimum}")
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError(f"shares must be finite, not negative and not all 0, got {list(shares)}")
    ranks = sorted((rank for rank, share in enumerate(shares) if share), key=lambda rank: -shares[rank])
    if minimum:
        del ranks[max(1, size // minimum) :]

    counts = [0] * len(shares)
    total = sum(shares[rank] for rank in ranks)
    while len(ranks) > 1 and shares[ranks[-1]] / total * size < minimum:
        counts[ranks.pop()] = minimum
        size -= minimum
        total = sum(shares[rank] for rank in ranks)
    for rank in ranks:
        counts[rank] = int(shares[rank] / total * size)
    left_over = size - sum(counts[rank] for rank in ranks)
    # What rounding left over goes where it lengthens the step least.
    ranks.sort(key=lambda rank: (counts[rank] >= minimum, (counts[rank] + 1) / shares[rank]))
    for rank in ranks[:left_over]:
        counts[rank] += 1
    return counts


def padded_shares(shares: Sequence[float], lengths: Sequence[int]) -> list[float]:
    """The shares of samples that give each worker its share of the padded tokens.

    `lengths` are sorted longest first and cut into consecutive runs, so a worker pads to its first.
    """
    size = len(lengths)

    def samples_within(tokens: float) -> list[float]:
        counts, start = [], 0.0
        for share in shares:
            counts.append(share * tokens / max(1, int(lengths[min(size - 1, int(start + 0.5))])))
            start += counts[-1]
        return counts

    low, high = size * max(1, int(lengths[-1])) + 0.0, size * max(1, int(lengths[0])) + 0.0
    while high > low * 1.01:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if sum(samples_within(middle)) < size else (low, middle)
    return samples_within(high)


def hinted_speeds(workers: int, speed_hint: tuple[int, float] | None) -> list[float]:
    """Relative speeds, the slowest being 1, from a hint of (the slow rank, how many times slower)."""
    if speed_hint is None:
        return [1.0] * workers
    slow_rank, ratio = speed_hint
    if not 0 <= slow_rank < workers:
        raise ValueError(f"the speed hint names rank {slow_rank}, but the ranks are 0 to {workers - 1}")
    if not 1 <= ratio < math.inf:
        raise ValueError(f"the speed hint's ratio must be at least 1, got {ratio}")
    return [1.0 if rank == slow_rank else ratio for rank in range(workers)]

"""Dealing samples of unlike cost among workers, and cutting one worker's samples into passes."""

from collections.abc import Sequence

import numpy as np

PASS_OVERHEAD = 1 / 8  # what a pass costs however few its tokens, as a share of a full one
MAX_EXCHANGES = 16
MAX_EXCHANGED = 128  # samples in a share. Larger shares come out even enough without


def deal_by_cost(costs: np.ndarray, shares: Sequence[float], minimum: int = 1) -> list[np.ndarray]:
    """The positions in `costs` for each worker, so that the last one finishes as early as it can.

    The dearest sample goes first, to whoever would finish it soonest; then samples are moved and swapped
    while that helps. A worker gets none or at least `minimum`, and each with a share gets some while
    there are enough, so that its speed stays measured.
    """
    ranks = sorted((rank for rank, share in enumerate(shares) if share), key=lambda rank: -shares[rank])
    ranks = ranks[: max(1, len(costs) // minimum)]
    dealt: dict[int, list[int]] = {rank: [] for rank in ranks}
    loads = dict.fromkeys(ranks, 0.0)
    for done, sample in enumerate(np.argsort(-costs, kind="stable").tolist()):
        short = [rank for rank in ranks for _ in range(minimum - len(dealt[rank]))]
        takers = short if len(short) >= len(costs) - done else ranks
        _, rank = min(((loads[rank] + costs[sample]) / shares[rank], rank) for rank in takers)
        dealt[rank].append(sample)
        loads[rank] += costs[sample]
    for _ in range(MAX_EXCHANGES):
        if not _relieve_the_last(dealt, costs, shares, minimum):
            break
    return [np.array(sorted(dealt.get(rank, ())), np.int64) for rank in range(len(shares))]


def _relieve_the_last(
    dealt: dict[int, list[int]], costs: np.ndarray, shares: Sequence[float], minimum: int
) -> bool:
    """Make the best move or swap between the last worker to finish and another, if one helps."""
    times = {rank: costs[own].sum() / shares[rank] for rank, own in dealt.items()}
    last = max(times, key=times.__getitem__)
    best, change = times[last] * (1 - 1e-9), None
    for other in sorted(dealt.keys() - {last}):
        if max(len(dealt[last]), len(dealt[other])) > MAX_EXCHANGED:
            continue
        returned = np.append(costs[dealt[other]], [0.0] * (len(dealt[last]) > minimum))  # the 0 is a move
        moved = costs[dealt[last]][:, None] - returned
        after = np.maximum(times[last] - moved / shares[last], times[other] + moved / shares[other])
        if after.min() < best:
            best, change = after.min(), (other, *divmod(int(after.argmin()), len(returned)))
    if change is None:
        return False
    other, given, taken = change
    if taken < len(dealt[other]):
        dealt[last].append(dealt[other].pop(taken))
    dealt[other].append(dealt[last].pop(given))
    return True


def joined_passes(lengths: np.ndarray, tokens: int, samples: int | None) -> list[np.ndarray]:
    """Few passes of even size, each of at most `tokens` and `samples`. A longer sample goes alone."""
    samples = samples or len(lengths)
    order = np.argsort(-lengths, kind="stable")
    alone, order = order[lengths[order] >= tokens], order[lengths[order] < tokens]
    count = max(-(-int(lengths[order].sum()) // tokens), -(-len(order) // samples))
    passes: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for sample in order.tolist():
        fitting = (n for n, load in enumerate(loads) if load + lengths[sample] <= tokens)
        emptiest = min((n for n in fitting if len(passes[n]) < samples), key=loads.__getitem__, default=None)
        if emptiest is None:
            passes.append([sample])
            loads.append(int(lengths[sample]))
        else:
            passes[emptiest].append(sample)
            loads[emptiest] += int(lengths[sample])
    return [*alone[:, None], *(np.sort(each) for each in passes)]


def padded_passes(
    lengths: np.ndarray, tokens: int, samples: int | None, minimum: int = 1
) -> list[np.ndarray]:
    """Groups of like length, cut where the padding saved is worth another pass.

    With its padding a group has at most `tokens`, and it has at most `samples`, as far as `minimum` allows.
    """
    order = np.argsort(-lengths, kind="stable")
    total = len(order)
    # The cheapest way to group the samples from each one on, and where its first group ends.
    cheapest, ends = np.append(np.full(total, np.inf), 0.0), np.full(total, total)
    for start in range(total - minimum, -1, -1):
        longest = max(1, int(lengths[order[start]]))
        most = max(2 * minimum - 1, min(tokens // longest, samples or total))
        sizes = np.arange(minimum, min(most, total - start) + 1)
        costs = PASS_OVERHEAD * tokens + sizes * longest + cheapest[start + sizes]
        cheapest[start], ends[start] = costs.min(), start + sizes[costs.argmin()]
    groups, start = [], 0
    while start < total:
        groups.append(order[start : ends[start]])
        start = ends[start]
    return groups

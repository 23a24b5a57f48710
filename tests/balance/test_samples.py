import itertools

import numpy as np
import pytest

from mpt.balance import BatchSplitter
from mpt.balance.samples import deal_by_cost, joined_passes, padded_passes


def uneven(seed, count):
    return np.random.default_rng(seed).lognormal(4.5, 0.7, count).astype(np.int64) + 2


def each_once(parts, count):
    return sorted(np.concatenate(parts).tolist()) == list(range(count))


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.7, 0.3]])
def test_a_deal_comes_close_to_the_best_of_all_deals(shares):
    excess = []
    for seed in range(30):
        costs = uneven(seed, 8).astype(float)
        found = max(
            costs[own].sum() / share for own, share in zip(deal_by_cost(costs, shares), shares, strict=True)
        )
        firsts = np.array(list(itertools.product([0, 1], repeat=8))) @ costs
        excess.append(found / np.maximum(firsts / shares[0], (costs.sum() - firsts) / shares[1]).min())
    assert max(excess) < 1.05 and np.mean(excess) < 1.01


@pytest.mark.parametrize(("count", "minimum"), [(1, 1), (2, 1), (3, 2), (5, 2), (9, 3), (400, 1)])
def test_every_sample_is_dealt_once_and_no_share_is_too_small(count, minimum):
    dealt = deal_by_cost(uneven(count, count).astype(float), [0.05, 0.0, 0.6, 0.35], minimum)
    assert each_once(dealt, count) and not len(dealt[1])
    sizes = [len(own) for own in dealt if len(own)]
    assert min(sizes) >= minimum and len(sizes) == min(3, count // minimum)


@pytest.mark.parametrize("samples", [None, 1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_passes_keep_their_limits(seed, samples):
    lengths = uneven(seed, 20)
    for cut, size in (joined_passes, np.sum), (padded_passes, lambda own: len(own) * own.max()):
        passes = cut(lengths, 300, samples)
        assert each_once(passes, 20)
        assert all(len(own) == 1 or size(lengths[own]) <= 300 for own in passes)
        assert max(map(len, passes)) <= (samples or 20)


def test_joined_passes_are_few_and_even():
    lengths = np.array([200, 100, 100, 150, 50, 900])
    assert [lengths[own].sum() for own in joined_passes(lengths, 512, None)] == [900, 300, 300]


def test_padded_groups_part_only_where_that_saves_more_than_a_pass():
    lengths = np.array([10, 200, 12, 190, 11])
    assert [sorted(lengths[own]) for own in padded_passes(lengths, 1024, None)] == [[190, 200], [10, 11, 12]]
    assert len(padded_passes(lengths, 100_000, None)) == 1
    assert sorted(map(len, padded_passes(lengths, 1, None, minimum=2))) == [2, 3]


def test_measured_speeds_set_the_first_shares_and_outlast_one_slow_step():
    splitter = BatchSplitter(2, speeds=[70.0, 30.0])
    assert [len(own) for own in splitter.deal(np.ones(100))] == [70, 30]
    splitter.report([70, 30], [1.0, 1.5])
    assert 0.27 < splitter.shares[1] < 0.3

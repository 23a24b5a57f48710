import itertools
import json
import math
import random
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpt.balance import BatchSplitter, split_batch


def simulate(splitter, costs, steps, *, size=64, noise=0.0, lag=0):
    """Run workers whose true costs are (fixed, per sample). Returns each step's counts and time."""
    rng, planned, history = random.Random(0), deque(), []
    for _ in range(steps):
        while len(planned) <= lag:
            planned.append(splitter.split(size))
        counts = planned.popleft()
        seconds = [
            (fixed + each * count) * rng.lognormvariate(0, noise) if count else 0.0
            for (fixed, each), count in zip(costs, counts, strict=True)
        ]
        splitter.report(counts, seconds)
        history.append((counts, step_seconds(costs, counts)))
    return history


def step_seconds(costs, counts):
    return max(fixed + each * count for (fixed, each), count in zip(costs, counts, strict=True) if count)


def loss_to_best(history, costs, size=64):
    best = min(step_seconds(costs, [n, size - n]) for n in range(size + 1))
    return sum(seconds for _, seconds in history) / len(history) / best - 1


@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [
        ([0.5, 0.5], 10, [5, 5]),
        ([0.5, 0.5], 11, [6, 5]),
        ([0.5, 0.5], 3, [2, 1]),
        ([0.7, 0.3], 10, [7, 3]),
        ([0.7, 0.3], 100, [70, 30]),
        ([0.5, 0.3, 0.2], 10, [5, 3, 2]),
        ([0.3, 0.7], 1, [0, 1]),
        ([0.99, 0.01, 0], 10, [9, 1, 0]),
    ],
)
def test_split_batch(shares, size, counts):
    assert split_batch(shares, size) == counts


@pytest.mark.parametrize("shares", [[], [0, 0], [1, -1], [1, math.nan]])
def test_bad_shares_are_refused(shares):
    with pytest.raises(ValueError, match="shares"):
        split_batch(shares, 10)


@given(
    shares=st.lists(st.just(0) | st.floats(1e-9, 1e3), min_size=1, max_size=8).filter(any),
    size=st.integers(0, 2000),
    minimum=st.integers(0, 5),
)
def test_counts_sum_exactly_and_respect_the_minimum(shares, size, minimum):
    counts = split_batch(shares, size, minimum)
    assert sum(counts) == size
    assert all(count == 0 or count >= min(minimum, size) for count in counts)
    assert all(share or not count for share, count in zip(shares, counts, strict=True))
    if not minimum:
        assert counts == pytest.approx([share / sum(shares) * size for share in shares], abs=1 + 1e-6)


def test_shares_follow_smoothed_throughput():
    splitter = BatchSplitter(2)
    splitter.report([0, 10], [1, math.nan])
    assert (splitter.shares, splitter.predict(0, 10)) == ([0.5, 0.5], None)
    splitter.report([30, 10], [1, 1])
    assert splitter.shares == pytest.approx([0.75, 0.25])
    splitter.report([0, 0], [0, 0])
    assert splitter.shares == pytest.approx([0.75, 0.25])
    splitter.report([30, 20], [1, 1])
    assert splitter.shares == pytest.approx([30 / 43, 13 / 43])


def test_a_hint_sets_the_first_split():
    assert BatchSplitter(2, speed_hint=(0, 3)).split(100) == [25, 75]


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("fixed", [0, 5, 20, 40])
def test_it_settles_near_the_best_split_under_noise(fixed, told, lag):
    costs = [(fixed, 1), (2.3 * fixed, 2.3)]
    splitter = BatchSplitter(2, fixed_seconds=[fixed, 2.3 * fixed] if told else None)
    history = simulate(splitter, costs, 600, noise=0.08, lag=lag)[40:]
    assert loss_to_best(history, costs) < 0.035
    assert sum(a != b for (a, _), (b, _) in itertools.pairwise(history)) < len(history) / 6


def test_the_fixed_cost_is_learned_as_shares_move():
    splitter = BatchSplitter(2)
    simulate(splitter, [(20, 1), (46, 2.3)], 40, lag=3)
    assert splitter.predict(0, 64) == pytest.approx(84, rel=0.02)
    assert splitter.predict(1, 64) == pytest.approx(193.2, rel=0.02)


def test_warm_up_and_a_stall_do_not_throw_the_split():
    costs, splitter = [(2, 1), (4.6, 2.3)], BatchSplitter(2, fixed_seconds=[2, 4.6])
    simulate(splitter, [(3000, 1), (50, 2.3)], 2)
    assert loss_to_best(simulate(splitter, costs, 30)[8:], costs) < 0.03
    before = splitter.split(64)
    simulate(splitter, [(2, 1), (5000, 2.3)], 1)
    assert all(counts == pytest.approx(before, abs=1) for counts, _ in simulate(splitter, costs, 10))


@pytest.mark.parametrize("lag", [0, 3])
def test_the_split_follows_a_swap_of_speeds(lag):
    costs, splitter = [(3, 1), (6.9, 2.3)], BatchSplitter(2, fixed_seconds=[3, 6.9])
    simulate(splitter, costs, 100, noise=0.03, lag=lag)
    after = simulate(splitter, costs[::-1], 30, noise=0.03, lag=lag)
    assert loss_to_best(after[4 + lag :], costs[::-1]) < 0.06


def test_a_slow_worker_keeps_enough_to_stay_measured():
    splitter = BatchSplitter(2)
    simulate(splitter, [(0, 1), (0, 19.5)], 30, size=100)
    assert splitter.split(100) == [95, 5]


@pytest.mark.parametrize("slow", [(0, 50), (80, 1)])
def test_a_worker_that_slows_the_step_rests_until_it_recovers(slow):
    costs, splitter = [(0, 1), slow], BatchSplitter(2)
    history = simulate(splitter, costs, 1000, noise=0.03)[30:]
    assert splitter.shares == [1, 0]
    assert 0 < sum(counts[1] > 0 for counts, _ in history) < 30
    assert loss_to_best(history, costs) < 0.04
    recovered = simulate(splitter, [(0, 1), (0, 1)], 1100)
    assert recovered[-1][0] == pytest.approx([32, 32], abs=1)


def test_long_samples_are_cut_by_padded_tokens():
    lengths = sorted((random.Random(n).randint(10, 400) for n in range(64)), reverse=True)
    splitter = BatchSplitter(2, speed_hint=(1, 2))

    def seconds(cut):
        return max(cut * lengths[0], 2 * (64 - cut) * lengths[cut])

    assert seconds(splitter.split(64, lengths)[0]) <= 1.03 * min(map(seconds, range(1, 64)))


def test_counts_come_in_quanta():
    assert BatchSplitter(2, quantum=8, speed_hint=(1, 2.3)).split(64) == [48, 16]
    assert BatchSplitter(2, quantum=8).split(6) == [3, 3]


TIMES = st.floats(1e-6, 1e3) | st.sampled_from([0, math.nan, math.inf])


@given(
    steps=st.lists(st.tuples(st.integers(1, 200), st.tuples(TIMES, TIMES, TIMES)), max_size=40),
    fixed=st.tuples(TIMES, TIMES, TIMES),
    minimum=st.integers(1, 4),
    quantum=st.integers(1, 8),
    padded=st.booleans(),
)
def test_any_timings_give_exact_splits_and_survive_a_resume(steps, fixed, minimum, quantum, padded):
    splitter = BatchSplitter(3, minimum=minimum, quantum=quantum, fixed_seconds=fixed)
    for size, seconds in steps:
        resumed = BatchSplitter(3, minimum=minimum, quantum=quantum)
        resumed.load_state_dict(json.loads(json.dumps(splitter.state_dict(), allow_nan=False)))
        lengths = range(size, 0, -1) if padded else None
        counts = splitter.split(size, lengths)
        assert counts == resumed.split(size, lengths)
        assert sum(counts) == size
        assert all(count == 0 or count >= min(minimum, size) for count in counts)
        splitter.report(counts, seconds)
        resumed.report(counts, seconds)
        assert splitter.shares == resumed.shares
        assert sum(splitter.shares) == pytest.approx(1)
        assert min(splitter.shares) >= 0


def test_a_step_during_which_the_speeds_changed_leaves_nobody_idle():
    splitter = BatchSplitter(2)
    fast, slow = 0.0006, 0.0018
    splitter.report([20, 20], [20 * fast, 20 * slow])
    splitter.report([30, 10], [15 * (fast + slow), 10 * slow])
    for first in (29, 27):
        splitter.report([first, 40 - first], [first * slow, (40 - first) * slow])
    for first in (20, 19, 19, 10):
        splitter.report([first, 40 - first], [first * slow, (40 - first) * fast])
    assert splitter.split(40) == [10, 30]

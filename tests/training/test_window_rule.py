import pytest

from mpt.config import ElCheConfig
from mpt.training.window_rule import WindowRule


def anchors(windows, sync=0.01, paces=(0.1, 0.1), drift=lambda window: 0.01, can_hide=False, **keys):
    """The slow worker's steps in each window."""
    rule, seen = WindowRule(ElCheConfig(**keys), 2, can_hide), []
    for window in range(windows):
        counts = rule.controller.counts if rule.whole else [rule.shared_batches] * 2
        seen.append(counts[1])
        rule.report(
            [pace * count for pace, count in zip(paces, counts, strict=True)], counts, sync, drift(window)
        )
    return seen


@pytest.mark.parametrize(("sync", "expected"), [(0.005, 1), (0.035, 4), (0.495, 50)])
def test_auto_finds_the_shortest_window_and_stays(sync, expected):
    assert anchors(20, sync)[10:] == [expected] * 10


def test_a_hidden_sync_needs_only_a_window_that_covers_it():
    assert anchors(20, 0.143, can_hide=True)[10:] == [2] * 10


def test_whole_batches_get_a_window_that_they_fill():
    assert anchors(20, 0.0001, paces=(0.1, 0.23), local_batch="whole", overhead_target=0.02)[-1] == 3


@pytest.mark.parametrize("local_batch", ["share", "whole"])
def test_max_batch_diff_bounds_each_move(local_batch):
    seen = anchors(30, 0.195, local_batch=local_batch, max_batch_diff=2)
    assert seen[-1] >= 18
    assert max(abs(b - a) for a, b in zip(seen, seen[1:], strict=False)) == 2  # noqa: RUF007


@pytest.mark.parametrize(("guard", "expected"), [(True, 4), (False, 8)])
def test_the_drift_guard_halves_a_window_whose_drift_keeps_rising(guard, expected):
    assert anchors(16, anchor=8, drift=lambda window: 0.01 * 1.2**window, drift_guard=guard)[-1] == expected

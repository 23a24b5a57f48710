import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpt.balance import DriftGuard, ElChe


def run_window(controller, batch_seconds, sync=0.0, drift=None):
    counts = controller.counts
    controller.report([n * t for n, t in zip(counts, batch_seconds, strict=True)], counts, sync, drift=drift)


@pytest.mark.parametrize("steady", [True, False])
@pytest.mark.parametrize(
    ("milliseconds", "sync", "options", "anchor", "counts"),
    [
        ([500, 1000], 10, {}, 10, [20, 10]),
        ([730, 1640], 10, {}, 10, [22, 10]),
        ([333, 500, 1000], 10, {}, 10, [30, 20, 10]),
        ([1000, 1000], 500, {}, 50, [50, 50]),
        ([500, 1000], 400, {}, 40, [80, 40]),
        ([500, 1000], 400, {"max_anchor": 30}, 30, [60, 30]),
        ([1000, 1000], 300, {}, 30, [30, 30]),
        ([1000, 1000], 5, {}, 10, [10, 10]),
        ([1000, 1000], 5, {"min_anchor": 1}, 9, [9, 9]),
        ([1000, 1000], 70, {"min_anchor": 1}, 10, [10, 10]),
        ([1000, 500], 10, {"speed_hint": (1, 2.3)}, 10, [10, 20]),
    ],
)
def test_first_report(milliseconds, sync, options, anchor, counts, steady):
    controller = ElChe(len(milliseconds), steady=steady, **options)
    controller.report([time / 1000 for time in milliseconds], [10] * len(milliseconds), sync / 1000)
    assert (controller.anchor, controller.counts) == (anchor, counts)


def test_counts_before_any_report():
    assert ElChe(2).counts == [10, 10]
    assert ElChe(2, speed_hint=(1, 2.3)).counts == [23, 10]
    assert ElChe(2, max_anchor=4).counts == [4, 4]
    assert ElChe(2, max_anchor=1).anchor == 1


@pytest.mark.parametrize("steady", [True, False])
def test_max_batch_diff_bounds_every_move_but_the_first(steady):
    controller = ElChe(2, max_batch_diff=3, steady=steady)
    controller.report([0.1, 0.02], [10, 10], 0)
    assert controller.counts == [10, 50]
    controller.report([0.1, 0.45], [10, 50], 0)
    assert controller.counts == [10, 47]


@pytest.mark.parametrize(
    ("new", "steady", "smoothed"),
    [(1.05, True, 1.005), (1.4, True, 1.16), (0.7, True, 0.91), (1.4, False, 1.16), (3.0, False, 2.6)],
)
def test_smoothing_grows_with_the_size_of_the_change(new, steady, smoothed):
    controller = ElChe(2, steady=steady)
    run_window(controller, [1, 1])
    run_window(controller, [1, new])
    assert controller.readings == pytest.approx([1, smoothed])


@pytest.mark.parametrize("bad", [0, math.nan, math.inf, -1])
def test_useless_readings_are_ignored(bad):
    controller = ElChe(2)
    run_window(controller, [1, 2])
    run_window(controller, [bad, 2], sync=math.nan)
    controller.report([5, 20], [0, 10], 0)
    assert (controller.readings, controller.counts) == ([1, 2], [20, 10])


def test_a_small_change_is_ignored_unless_the_anchor_moved():
    controller = ElChe(2)
    run_window(controller, [1, 2])
    run_window(controller, [1, 2.5])
    assert controller.counts == [20, 10]
    controller = ElChe(2, min_anchor=1, anchor=20)
    run_window(controller, [1, 2])
    run_window(controller, [1, 2])
    assert controller.counts == [36, 18]


def test_the_overhead_target_is_held_in_bounds():
    assert [ElChe(2, overhead_target=x).overhead_target for x in (0, 0.2, 3)] == [0.01, 0.2, 0.5]


@pytest.mark.parametrize(("factor", "anchor"), [(0.5, 5), (0.25, 3), (0.0, 1), (0.3, 3), (7, 10)])
def test_nudging(factor, anchor):
    controller = ElChe(2)
    run_window(controller, [1, 2])
    controller.nudge(factor)
    assert controller.counts == [2 * anchor, anchor]
    run_window(controller, [1, 2])
    assert controller.anchor == anchor


def test_capping():
    controller = ElChe(2, speed_hint=(1, 2))
    assert controller.capped(15) == [10, 5]
    assert controller.capped(31) == controller.counts == [20, 10]
    controller = ElChe(3, anchor=1)
    run_window(controller, [1, 100, 100])
    assert controller.counts == [100, 1, 1]
    assert controller.capped(10) == [10, 0, 0]


@pytest.mark.parametrize(
    "options",
    [{"workers": 1}, {"anchor": 0}, {"max_anchor": 0}, {"speed_hint": (2, 2)}, {"speed_hint": (1, 0.5)}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError):
        ElChe(**{"workers": 2, **options})


def test_one_stall_leaves_no_mark():
    controller = ElChe(2)
    for _ in range(3):
        run_window(controller, [1, 2.3], sync=1)
    run_window(controller, [1, 200], sync=500)
    assert controller.anchor == 10
    assert controller.counts[0] < 30
    run_window(controller, [1, 2.3], sync=1)
    assert controller.counts == [23, 10]


def test_warm_up_leaves_no_mark():
    controller = ElChe(2, anchor=2, min_anchor=1)
    run_window(controller, [9, 2], sync=300)
    assert controller.anchor == 200
    for _ in range(3):
        run_window(controller, [1, 2], sync=0.35)
    assert controller.counts == [4, 2]


def test_counts_follow_a_swap_of_speeds():
    controller = ElChe(2)
    for speeds in [[1, 2.3]] * 5 + [[2.3, 1]] * 2:
        run_window(controller, speeds)
    assert controller.counts == [10, 23]


def test_a_window_cut_short_does_not_raise_the_anchor():
    controller = ElChe(2, steady=False)
    run_window(controller, [1, 2], sync=1.5)
    controller.report([2, 2], [2, 1], 1.5)
    assert controller.anchor == 10


def test_the_guard_fires_on_a_steady_rise_only():
    rng = random.Random(0)

    def alarms(drifts):
        guard = DriftGuard()
        return sum(guard.observe(drift) is not None for drift in drifts)

    assert alarms(1.1**n * rng.uniform(0.95, 1.05) for n in range(10)) == 1
    assert alarms(rng.lognormvariate(0, 0.3) for _ in range(2000)) == 0
    assert alarms([1] * 20 + [5] * 20) == 0
    assert alarms(0.9**n for n in range(40)) == 0
    assert alarms([0, math.nan, math.inf] * 10) == 0


def test_the_guard_outranks_the_overhead_rule_until_drift_calms():
    controller = ElChe(2)
    run_window(controller, [1, 1], sync=4)
    assert controller.anchor == 40
    for n in range(10):
        run_window(controller, [1, 1], sync=4, drift=1.2**n)
    for _ in range(15):
        assert controller.counts == [20, 20]
        run_window(controller, [1, 1], sync=4, drift=1)
    for _ in range(100):
        run_window(controller, [1, 1], sync=4, drift=1)
    assert controller.anchor == 40


TIMES = st.floats(1e-6, 1e3) | st.sampled_from([0, math.nan, math.inf])


@given(
    windows=st.lists(st.tuples(st.tuples(TIMES, TIMES, TIMES), TIMES, TIMES), min_size=1, max_size=15),
    max_anchor=st.integers(1, 300),
    cap=st.integers(0, 500),
)
def test_any_timings_keep_the_bounds_and_survive_a_resume(windows, max_anchor, cap):
    controller = ElChe(3, max_anchor=max_anchor)
    for window in windows:
        resumed = ElChe(3, max_anchor=max_anchor)
        resumed.load_state_dict(json.loads(json.dumps(controller.state_dict(), allow_nan=False)))
        run_window(controller, *window)
        run_window(resumed, *window)
        assert resumed.state_dict() == controller.state_dict()
        assert 1 <= controller.anchor <= max_anchor
        assert min(controller.counts) >= 1
        capped = controller.capped(cap)
        assert sum(capped) == min(cap, sum(controller.counts))
        assert all(0 <= part <= count for part, count in zip(capped, controller.counts, strict=True))

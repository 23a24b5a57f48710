"""The order of trials, on a simulated clock."""

import itertools
import signal
from types import SimpleNamespace

import pytest

from mpt.config import Worker, parse_config
from mpt.sweep.scheduler import Scheduler, sweep_workers


class Timed:
    """Takes ten ticks on a worker that is not slowed."""

    def __init__(self, clock):
        self.clock, self.worker, self.signals, self.ticks = clock, None, [], 10
        self.send_signal = self.signals.append

    def start(self, worker):
        self.worker, self.end = worker, self.clock.now + round(self.ticks * worker.slowdown)

    def poll(self):
        return self.clock.now >= self.end


def schedule(slowdowns, count=12):
    clock = SimpleNamespace(now=0)
    tasks = [Timed(clock) for _ in range(count)]
    workers = [Worker(device="cpu", slowdown=each) for each in slowdowns]
    return clock, tasks, Scheduler(tasks, workers, lambda: clock.now)


def run_out(clock, scheduler):
    for clock.now in itertools.count():
        if not scheduler.advance():
            return clock.now


def on_slow_worker(tasks):
    return [index for index, task in enumerate(tasks) if task.worker.slowdown > 1]


def test_each_worker_takes_the_next_trial_as_it_comes_free():
    clock, tasks, scheduler = schedule([1, 2.3], count=13)
    assert run_out(clock, scheduler) == 4 * 23
    assert on_slow_worker(tasks) == [1, 4, 7, 10]


@pytest.mark.parametrize("slowdowns", [(1, 1), (1, 2.3), (2.7, 1), (1, 5), (1, 1.5, 3.1), (4, 1, 1)])
def test_equal_trials_end_as_soon_as_any_schedule_could(slowdowns):
    clock, tasks, scheduler = schedule(slowdowns)
    ends = sorted(round(10 * each) * count for each in slowdowns for count in range(1, 13))
    assert run_out(clock, scheduler) == ends[11]
    assert all(task.worker for task in tasks)


def test_a_slow_worker_does_not_wait_for_a_trial_that_runs_long():
    clock, tasks, scheduler = schedule([1, 2.7], count=5)
    tasks[3].ticks = 200
    assert run_out(clock, scheduler) == 220
    assert on_slow_worker(tasks) == [1, 4]


def test_after_a_stop_no_trial_starts():
    clock, tasks, scheduler = schedule([1], count=2)
    scheduler.advance()
    scheduler.send_signal(signal.SIGTERM)
    clock.now = 100
    assert not scheduler.advance()
    assert (tasks[0].signals, tasks[1].worker) == ([signal.SIGTERM], None)


def test_workers_keep_their_own_settings_and_leave_the_rest_to_the_trial(tmp_path):
    workers = [{"device": "cpu", "precision": "bf16", "threads": 3}, "cpu"]
    mapping = {"model": "mlp", "data": {"train": "a.npz"}, "precision": {"mode": "fp32"}}
    first, second = sweep_workers(parse_config(mapping | {"distributed": {"workers": workers}}, tmp_path))
    assert (first.precision, first.threads, second.precision) == ("bf16", 3, None)
    assert second.threads >= 1

"""The order of trials, on a simulated clock."""

import itertools
import signal
from types import SimpleNamespace

from mpt.config import Worker, parse_config
from mpt.sweep.scheduler import Scheduler, sweep_workers


class Timed:
    """Takes ten ticks on a worker that is not slowed."""

    def __init__(self, clock):
        self.clock, self.worker, self.signals = clock, None, []
        self.send_signal = self.signals.append

    def start(self, worker):
        self.worker, self.end = worker, self.clock.now + round(10 * worker.slowdown)

    def poll(self):
        return self.clock.now >= self.end


def schedule(slowdowns, count=12):
    clock = SimpleNamespace(now=0)
    tasks = [Timed(clock) for _ in range(count)]
    return clock, tasks, Scheduler(tasks, [Worker(device="cpu", slowdown=each) for each in slowdowns])


def test_each_worker_takes_the_next_trial_as_it_comes_free():
    clock, tasks, scheduler = schedule([1, 2.3])
    for clock.now in itertools.count():
        if not scheduler.advance():
            break
    assert [index for index, task in enumerate(tasks) if task.worker.slowdown > 1] == [1, 4, 7, 10]
    assert clock.now == 4 * 23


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

"""Training on a simulated clock, which only sleeps and waits for other workers move."""

import threading
import time
from unittest import mock

import torch.distributed as dist

from tests.support.pool import Finished, train_on_rank

TICK = 1e-6  # for each look at the clock, so that no span is empty


class SimulatedClock:
    """A background thread has a time of its own, as its sleeps run beside the main thread's."""

    def __init__(self, group):
        self._group, self._times, self._all_reduce = group, {threading.main_thread(): 0.0}, dist.all_reduce

    def now(self):
        return self.sleep(TICK)

    def sleep(self, seconds):
        thread = threading.current_thread()
        self._times[thread] = self._times.get(thread, 0.0) + seconds
        return self._times[thread]

    def all_reduce(self, *arguments, **options):
        if threading.current_thread() is threading.main_thread():
            self._times[threading.main_thread()] = max(self._group.gather(self.now()))
        return self._all_reduce(*arguments, **options)


def _train(group, job):
    clock = SimulatedClock(group)
    with (
        mock.patch.multiple(time, perf_counter=clock.now, monotonic=clock.now, sleep=clock.sleep),
        mock.patch.object(dist, "all_reduce", clock.all_reduce),
    ):
        return train_on_rank(group, job)


def train(pool, config, run_dir):
    """Like `pool.train`. The workers sum through gloo, where the clock sees them meet."""
    job = pool.job({**config, "distributed": {**config["distributed"], "shared_memory": False}}, run_dir)
    return Finished(job.run_dir, pool.call(len(job.workers), _train, job)[0])

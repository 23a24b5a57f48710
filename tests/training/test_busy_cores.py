import os
import subprocess
import sys
import time

import pytest

from mpt.training.monitoring.busy_cores import SchedulerSeconds, busy_cores_notes, scheduler_seconds
from tests.support.scripted_run import plan


@pytest.mark.parametrize(
    ("worker", "after", "told"),
    [
        ({"threads": 2}, (3.0, 2.0), True),
        ({"threads": 2}, (9.0, 1.5), False),
        ({"threads": 2}, (1.1, 1.1), False),  # too short to tell
        ({"threads": 1}, (3.0, 2.0), False),
        ({"threads": 2, "device": "cuda:0"}, (3.0, 2.0), False),
    ],
)
def test_only_several_cpu_threads_that_waited_long_are_told(worker, after, told):
    notes = busy_cores_notes(plan(0, **worker), SchedulerSeconds(1.0, 1.0), SchedulerSeconds(*after))
    assert bool(notes) == told


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel keeps no such count")
def test_a_process_on_the_same_core_shows_as_waiting():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        before, until = scheduler_seconds(), time.thread_time() + 0.2
        while time.thread_time() < until:
            pass
        assert scheduler_seconds().waited > before.waited
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)

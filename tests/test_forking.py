import contextlib
import itertools
import multiprocessing.connection
import os
import signal
import time

import numpy as np
import pytest
import torch

from mpt import forking
from mpt.data.datasets.collate import stack
from mpt.data.datasets.from_targets import source_of
from mpt.data.loading.prefetch import Prefetcher
from mpt.errors import MptError
from mpt.memory.isolated import in_child
from tests.support import user_data


def disturb_children(monkeypatch, count, disturb=signal.pause, waits=(0.1, 60)):
    """The first `count` children call `disturb` inside the fork. A pause is a wait on an inherited lock."""
    fork, numbers = os.fork, itertools.count()

    def disturbed_fork():
        number, pid = next(numbers), fork()
        if pid == 0 and number < count:
            disturb()
        return pid

    monkeypatch.setattr(os, "fork", disturbed_fork)
    monkeypatch.setattr(forking, "START_SECONDS", waits)


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def source():
    return source_of(user_data.Augmented(), stack, "data.train", 0, 2)


def terminate_self():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("disturb", [signal.pause, terminate_self])
def test_a_loader_serves_after_a_hang_or_a_stop_signal_in_the_fork(monkeypatch, source, disturb):
    disturb_children(monkeypatch, 1, disturb)
    with contextlib.closing(Prefetcher(source, torch.device("cpu"), 1)) as feed:
        feed.push(np.arange(2), 1)
        assert feed._loading[0].exception(timeout=60) is None
        torch.testing.assert_close(feed.pop(), source.fetch(np.arange(2), 1))


def test_a_loader_that_never_starts_is_an_error_that_names_the_way_out(monkeypatch, source):
    disturb_children(monkeypatch, 2, waits=(0.05, 0.05))
    with pytest.raises(MptError, match=r"did not start, in 2 attempts\. data\.loader_workers=0"):
        Prefetcher(source, torch.device("cpu"), 1)


def test_a_traced_pass_that_hangs_in_the_fork_is_run_again(monkeypatch):
    disturb_children(monkeypatch, 1)
    assert in_child(lambda: 7) == 7


def test_a_child_that_dies_in_the_fork_keeps_its_exit_code(monkeypatch):
    disturb_children(monkeypatch, 1, lambda: os._exit(3), waits=(60,))
    child = forking.start_fork(lambda: None)
    child.join()
    assert child.exitcode == 3


def test_a_child_that_starts_just_too_late_does_no_work(monkeypatch, tmp_path):
    def work():
        with (tmp_path / "done").open("a") as file:
            file.write("x")

    def late_wait(objects, seconds):
        ready = multiprocessing.connection.wait(objects)
        time.sleep(0.3)
        return ready if seconds else []

    monkeypatch.setattr(forking, "wait", late_wait)
    monkeypatch.setattr(forking, "START_SECONDS", (0, 60))
    forking.start_fork(work).join()
    assert (tmp_path / "done").read_text() == "x"


def test_an_interrupted_wait_ends_the_child(monkeypatch):
    disturb_children(monkeypatch, 1)
    monkeypatch.setattr(forking, "wait", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        forking.start_fork(lambda: None)

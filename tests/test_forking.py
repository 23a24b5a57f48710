import contextlib
import itertools
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch

from mpt import forking
from mpt.data.collate import stack
from mpt.data.from_targets import source_of
from mpt.data.prefetch import Prefetcher
from mpt.footprint.isolated import in_child
from tests.support import user_data


def hang_children(monkeypatch, hangs, waits=(0.1, 60)):
    """The forks that `hangs` picks by their number never return in the child, as on an inherited lock."""
    fork, numbers = os.fork, itertools.count()

    def hanging_fork():
        hung = hangs(next(numbers))
        pid = fork()
        while hung and pid == 0:
            signal.pause()
        return pid

    monkeypatch.setattr(os, "fork", hanging_fork)
    monkeypatch.setattr(forking, "START_SECONDS", waits)


def test_a_loader_that_hangs_in_the_fork_is_replaced(monkeypatch):
    source, indices = source_of(user_data.Augmented(), stack, "data.train", 0, 2), np.arange(2)
    before = set(multiprocessing.active_children())
    hang_children(monkeypatch, lambda number: number == 0)
    with contextlib.closing(Prefetcher(source, torch.device("cpu"), 1)) as feed:
        assert len(set(multiprocessing.active_children()) - before) == 1
        feed.push(indices, 1)
        assert feed._loading[0].exception(timeout=60) is None
        torch.testing.assert_close(feed.pop(), source.fetch(indices, 1))


def test_a_traced_pass_that_hangs_in_the_fork_is_run_again(monkeypatch):
    hang_children(monkeypatch, lambda number: number == 0)
    assert in_child(lambda: 7) == 7


def test_a_child_that_is_only_slow_to_start_does_its_work_once(monkeypatch, tmp_path):
    def work():
        with (tmp_path / "done").open("a") as file:
            file.write("x")

    monkeypatch.setattr(forking, "START_SECONDS", (0, 0, 0, 60))
    forking.start_fork(work).join()
    assert (tmp_path / "done").read_text() == "x"


def test_children_that_never_start_are_an_error_and_none_is_left(monkeypatch):
    before = set(multiprocessing.active_children())
    hang_children(monkeypatch, lambda number: True, waits=(0.05, 0.05))
    with pytest.raises(ChildProcessError, match="did not start, in 2 attempts"):
        forking.start_fork(lambda: None)
    assert set(multiprocessing.active_children()) <= before

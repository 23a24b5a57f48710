import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from mpt.data.datasets.collate import stack
from mpt.data.datasets.from_targets import source_of
from mpt.data.loading.prefetch import Prefetcher, choose_loader_workers
from mpt.errors import MptError
from tests.support import toys, user_data
from tests.support.cli import wait_until

CPU = torch.device("cpu")
REQUESTS = [np.arange(start, start + 2) for start in range(0, 12, 2)]


def source(dataset):
    return source_of(dataset, stack, "data.train", 0, 2)


def drain(feed, requests=REQUESTS):
    for indices in requests:
        feed.push(indices, 1)
    return [feed.pop() for _ in requests]


@pytest.mark.parametrize("dataset", [user_data.Augmented(), user_data.Shuffled()])
def test_loader_processes_give_the_inline_batches_in_order(dataset):
    before = set(multiprocessing.active_children())
    shared = source(dataset)
    inline = drain(Prefetcher(shared, CPU, 0))
    with contextlib.closing(Prefetcher(shared, CPU, 2)) as feed:
        assert feed.prefetches
        torch.testing.assert_close(drain(feed), inline, rtol=0, atol=0)
    assert set(multiprocessing.active_children()) == before


def test_a_temporary_folder_too_long_for_a_socket_changes_no_batch(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", str(folder))
    shared = source(user_data.Augmented())
    with contextlib.closing(Prefetcher(shared, CPU, 1)) as feed:
        torch.testing.assert_close(drain(feed), drain(Prefetcher(shared, CPU, 0)), rtol=0, atol=0)


def test_a_loader_outlasts_the_signals_that_stop_a_run():
    before = set(multiprocessing.active_children())
    with contextlib.closing(Prefetcher(source(user_data.Augmented()), CPU, 1)) as feed:
        first = drain(feed)
        (loader,) = set(multiprocessing.active_children()) - before
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(loader.pid, number)
        torch.testing.assert_close(drain(feed), first)


@pytest.mark.parametrize(
    ("fatal", "message"), [(False, r"(?s)user_data.py.*ZeroDivisionError"), (True, "died")]
)
def test_a_loaders_failure_reaches_the_worker(fatal, message):
    feed = Prefetcher(source(user_data.Faulty(fatal=fatal)), CPU, 1)
    with contextlib.closing(feed), pytest.raises(MptError, match=message):
        drain(feed)


def test_a_loader_dies_with_its_worker():
    script = (
        "import sys, torch; from mpt.data.loading.prefetch import Prefetcher\n"
        "from mpt.data.datasets.arrays import ArraySource\n"
        "feed = Prefetcher(ArraySource([torch.ones(1)]), torch.device('cpu'), 2)\n"
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as worker:
        worker.stdout.readline()
        loaders = psutil.Process(worker.pid).children()
        worker.kill()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(loaders) >= 2
    wait_until(lambda: all(map(gone, loaders)), timeout=20)


@pytest.mark.parametrize(
    ("dataset", "fetch_seconds", "spare_cores", "expected"),
    [
        (user_data.Augmented(), 0.3, 8, 4),
        (user_data.Augmented(), 0.3, 2, 2),
        (user_data.Augmented(), 0.3, 0, 0),
        (user_data.Augmented(), 0.002, 8, 0),
        (user_data.Shuffled(), 0.3, 8, 1),
        (toys.points(), 0.3, 8, 0),
    ],
)
def test_loaders_are_used_only_where_they_can_hide_a_slow_fetch(
    dataset, fetch_seconds, spare_cores, expected
):
    assert choose_loader_workers(source(dataset), fetch_seconds, 0.1, spare_cores) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_arrive_on_the_gpu(workers):
    shared = source(user_data.Augmented())
    with contextlib.closing(Prefetcher(shared, torch.device("cuda:0"), workers)) as feed:
        batches = drain(feed)
    assert all(tensor.is_cuda for batch in batches for tensor in batch)
    torch.testing.assert_close(batches, drain(Prefetcher(shared, CPU, 0)), check_device=False)

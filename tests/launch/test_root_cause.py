import itertools
import signal

import pytest

from mpt.launch.root_cause import hang_cause, root_cause
from mpt.launch.workers.state import GroupState, WorkerState
from mpt.worker.heartbeat import Phase
from mpt.worker.job import ExitReport, Outcome


def exited(rank, kind, time, **fields):
    return WorkerState(rank=rank, gone=True, exit_report=ExitReport(kind=kind, time=time, **fields))


@pytest.mark.parametrize(
    ("workers", "rank", "words"),
    [
        ([exited(0, "peer_lost", 1), exited(1, "error", 2, message="mine")], 1, "rank 1 failed: mine"),
        ([exited(0, "error", 2), exited(1, "error", 1, message="first")], 1, "first"),
        ([exited(0, "peer_lost", 1), WorkerState(rank=1, gone=True, exit_code=-9)], 1, "out of memory"),
        ([WorkerState(rank=0, gone=True, exit_code=-6), exited(1, "error", 1, message="mine")], 1, "mine"),
        ([WorkerState(rank=0), WorkerState(rank=1, gone=True, exit_code=7)], 1, "status 7"),
    ],
)
def test_the_cause_is_blamed_and_not_its_victims(workers, rank, words):
    for order in itertools.permutations(workers):
        ended = root_cause([GroupState(workers=list(order))])
        assert (ended.exit_status, ended.rank) == (1, rank)
        assert words in ended.message


@pytest.mark.parametrize(
    ("outcome", "status", "exit_status"),
    [
        (Outcome(reason="completed"), "completed", 0),
        (Outcome(reason="diverged"), "diverged", 3),
        (Outcome(reason="max_time"), "interrupted", 75),
        (Outcome(reason="signal", signal=signal.SIGINT), "interrupted", 130),
        (Outcome(reason="signal", signal=signal.SIGTERM), "interrupted", 143),
    ],
)
def test_rank_0s_outcome_stands_even_if_another_dies_on_the_way_out(outcome, status, exit_status):
    ended = root_cause(
        [GroupState(workers=[exited(0, "finished", 1, outcome=outcome), WorkerState(rank=1, gone=True)])]
    )
    assert (ended.status, ended.exit_status) == (status, exit_status)


def test_when_all_wait_nobody_is_blamed_and_all_stacks_show():
    workers = [WorkerState(rank=rank, phase=Phase.WAITING, stack=f"stack {rank}") for rank in (0, 1)]
    ended = hang_cause([GroupState(workers=workers)], 5)
    assert ended.rank is None
    assert "stack 0" in ended.traceback and "stack 1" in ended.traceback

"""Crashes, hangs and bad input: who is blamed, what restarts, and what is left."""

import signal

import pytest

from mpt.checkpoint.store import newest_whole
from tests.support import faulty
from tests.support.cli import run_mpt
from tests.support.project import STEPS, assert_plain_loops_weights


def test_each_failure_names_its_rank_and_cause_until_the_restarts_run_out(project):
    project.order(faulty.crash, step=5, rank=1)
    project.order(faulty.die, step=10, rank=1)
    project.order(faulty.hold_the_gil, step=15, rank=1)
    settings = ("distributed.workers=2", "distributed.timeout=3s", "checkpoint.every=2")
    output = project.train(*settings, "distributed.max_restarts=2", status=1).output

    first, second = (note["message"] for note in project.events("note") if note["code"] == "restart")
    assert "rank 1 failed: ValueError: my own [/bold] mistake" in first
    assert "rank 1 was killed by SIGKILL" in second
    (ended,) = project.events("ended")
    assert ended["rank"] == 1
    assert "rank 1 hung" in output
    assert "in hold_the_gil" in output
    assert 'raise ValueError("my own [/bold] mistake")' in output
    assert "in crash" in (project.run / "logs/rank1.log").read_text()
    assert "reset by peer" not in output and "lost contact" not in output
    assert project.report()["status"] == "failed"
    assert [event["step"] > 0 for event in project.events("started")] == [False, True, True]


def test_a_crashed_run_finishes_by_itself(project):
    project.order(faulty.segfault, step=13)
    output = project.train("distributed.max_restarts=2", "checkpoint.every=4").output
    assert "rank 0 was killed by SIGSEGV" in output
    assert "in segfault" in output
    assert_plain_loops_weights(project.weights())
    assert (project.report()["steps"], project.report()["samples"]) == (STEPS, 3 * 96)


def test_divergence_exits_3_and_is_not_restarted(project):
    project.train(
        "optimizer.lr=1e38", "precision.max_skipped_steps=3", "distributed.max_restarts=2", status=3
    )
    assert project.report()["status"] == "diverged"
    assert len(project.events("launched")) == 1


def test_a_checkpoint_that_cannot_be_written_fails_the_run_and_spares_the_older_one(project):
    held = project.order(faulty.wait, step=9)
    project.order(faulty.fill_the_disk, step=10)
    with project.start("model.args.width=8000", "checkpoint.every=8", "checkpoint.keep=1") as command:
        command.wait_until(lambda: held.exists() and project.events("saved"))
        held.unlink()
        command.wait(1)
    assert "checkpoint" in project.events("ended")[0]["message"]
    assert "Traceback" not in command.output
    newest, passed_over = newest_whole(project.run / "checkpoints")
    assert newest.name.endswith("step-8")
    assert not passed_over


@pytest.mark.parametrize(
    ("source", "override", "complaint"),
    [
        ("import neighbour\nneighbour.divide(0)\n", "seed=0", "1 / by"),
        pytest.param("", "model.target=job.py:nett", "nett", marks=pytest.mark.long),
        pytest.param("", "data.train.args.count=0", "data.train", marks=pytest.mark.long),
    ],
)
def test_bad_input_found_by_workers_is_said_once_and_leaves_no_run(project, source, override, complaint):
    (project.folder / "neighbour.py").write_text("def divide(by):\n    return 1 / by\n")
    with (project.folder / "job.py").open("a") as job:
        job.write(source)
    settings = (override, "distributed.workers=2", "distributed.max_restarts=2")
    result = run_mpt("train", "train.yaml", *settings, cwd=project.folder, status=2)
    assert result.output.count("error:") == result.output.count(complaint) == 1
    assert not (project.folder / "runs").exists()


@pytest.mark.long
def test_a_suspended_worker_is_named_though_it_was_waiting(project):
    held = project.order(faulty.wait, step=STEPS - 1)  # were it woken, the run would finish at once
    with project.start("distributed.workers=2", "distributed.timeout=3s") as command:
        command.wait_until(held.exists)
        command.worker(1).send_signal(signal.SIGSTOP)
        held.unlink()
        command.wait(1)
    assert "rank 1 was suspended" in command.output


@pytest.mark.long
def test_losing_torchrun_ends_the_run(project):
    held = project.order(faulty.wait, step=5)
    with project.start() as command:
        command.wait_until(held.exists)
        command.worker(0).parent().kill()
        command.wait(1)
    assert "torchrun was killed" in command.output

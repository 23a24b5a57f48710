"""Stopping and going on, with real processes and real signals."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from mpt.worker.heartbeat import SCRATCH_VARIABLE, Heartbeat, WorkerFiles
from tests.support import faulty
from tests.support.cli import run_mpt, wait_until
from tests.support.project import STEPS, Project, assert_plain_loops_weights

RANDOM_HALF = (
    "distributed.workers=2",
    "precision.mode=fp16",
    "precision.scaler.growth_interval=3",
    "model.args.dropout=0.3",
    "data.shuffle=true",
)


def stop_at(command, held, send):
    command.wait_until(held.exists)
    command.wait_until(lambda: "step" in command.output)
    send()
    command.wait_until(lambda: "Stopping after a checkpoint" in command.output)
    held.unlink()


def history(project):
    """Each step's last record, since a step that was lost is trained again."""
    return {
        step: row
        for event in project.events("steps")
        for step, *row in zip(event["step"], event["loss"], event["lr"], event["scale"], strict=True)
    }


def test_a_run_stopped_again_and_again_equals_the_uninterrupted_one_bit_for_bit(project, tmp_path):
    whole = Project(tmp_path / "whole")
    whole.train(*RANDOM_HALF)

    early, held = project.order(faulty.wait, step=3), project.order(faulty.wait, step=10)
    with project.start(*RANDOM_HALF, "data.loader_workers=1", "checkpoint.keep=5") as command:
        command.wait_until(early.exists)
        os.killpg(command.process.pid, signal.SIGUSR1)
        files = WorkerFiles(Path(command.worker(0).environ()[SCRATCH_VARIABLE]), 0)
        command.wait_until(lambda: Heartbeat(files.heartbeat).save_requests)
        early.unlink()
        stop_at(command, held, lambda: os.killpg(command.process.pid, signal.SIGINT))
        command.wait(130)
    assert "mpt train --resume" in command.output
    assert project.report()["status"] == "interrupted"
    assert (project.run / "report.html").exists()
    saved = [event["step"] for event in project.events("saved")]
    assert saved[0] < 8
    assert 8 < saved[-1] == project.report()["steps"] < 16

    # As a scheduler does it: every process of the job gets the signal, loaders and torchrun too.
    held = project.order(faulty.wait, step=14)
    with project.start(
        *RANDOM_HALF, "data.loader_workers=1", "checkpoint.keep=5", "--auto-resume"
    ) as command:
        stop_at(command, held, lambda: [process.terminate() for process in command.processes()])
        command.wait(143)
    assert project.report()["steps"] in (15, 16)

    newest = max((project.run / "checkpoints").glob("0*"))
    damaged = newest / "model.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert f"Passed over a checkpoint: {newest.name}" in project.resume("data.loader_workers=0").output

    torch.testing.assert_close(project.weights(), whole.weights(), rtol=0, atol=0)
    assert history(project) == history(whole)
    ours, theirs = project.report(), whole.report()
    assert ours["scaler"]["num_scale_increases"] > 0
    for key in ("status", "steps", "samples", "skipped_steps", "scaler"):
        assert ours[key] == theirs[key]
    assert any(newest.name in finding["message"] for finding in ours["findings"])


@pytest.mark.long
def test_a_requeued_job_goes_on_with_other_workers_and_then_for_more_epochs(project):
    project.train("--auto-resume", "train.max_time=1s", "train.epochs=2", status=75)
    assert project.report()["status"] == "interrupted"
    assert 0 < project.report()["steps"] < 16

    before = project.contents()
    refusal = project.resume("model.args.width=9", "data.train.args.count=84", status=2)
    assert "0.weight" in refusal.stderr
    assert "96" in refusal.stderr and "84" in refusal.stderr
    assert project.contents() == before

    others = ("--auto-resume", "train.epochs=2", "distributed.workers=3", "distributed.policy=balanced")
    project.train(*others)
    assert_plain_loops_weights(project.weights(), epochs=2)

    before = project.contents()
    assert "Nothing is left to do" in project.train(*others).stdout
    assert "Nothing is left to do" in project.resume().stdout
    assert "never overwritten" in project.train(status=2).stderr
    assert "model.args.width" in project.resume("model.args.width=9", status=2).stderr
    assert project.contents() == before

    project.resume("train.epochs=3", "distributed.workers=1")
    assert_plain_loops_weights(project.weights(), epochs=3)
    assert (project.report()["steps"], project.report()["samples"]) == (STEPS, 3 * 96)
    assert "epochs: 3" in (project.run / "config.yaml").read_text()


def test_a_killed_launcher_takes_its_workers_along_and_the_run_starts_over(project, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    stuck = project.order(faulty.hold_the_gil, step=5)
    with project.start("data.loader_workers=1", env={"TMPDIR": str(scratch)}) as command:
        command.wait_until(stuck.exists)
        assert project.report()["status"] == "running"
        assert "in use by another run" in project.resume(status=2).stderr
        os.killpg(command.process.pid, signal.SIGKILL)
        wait_until(lambda: not command.processes(), timeout=30)
    assert project.report()["status"] == "failed"
    assert not list(scratch.glob("mpt-*"))

    project.resume("data.loader_workers=0")
    assert_plain_loops_weights(project.weights())
    assert project.report()["steps"] == STEPS


def test_a_second_ctrl_c_stops_at_once_and_nothing_restarts(project):
    stuck = project.order(faulty.hold_the_gil, step=5)
    with project.start("distributed.max_restarts=2") as command:
        command.wait_until(lambda: stuck.exists() and "step" in command.output)
        command.process.send_signal(signal.SIGINT)
        command.wait_until(lambda: "Stopping after a checkpoint" in command.output)
        time.sleep(0.2)  # sooner, it would pass for a wrapper's echo of the first
        command.process.send_signal(signal.SIGINT)
        command.wait(130)
    assert project.report()["status"] == "interrupted"
    assert len(project.events("launched")) == 1


def test_a_signal_during_start_up_stops_without_waiting_for_it(project):
    (project.folder / "job.py").write_text("import time\ntime.sleep(1000)\n")
    with project.start() as command:
        command.wait_until((project.run / "report.json").exists)
        command.process.terminate()
        command.wait(143)
    assert project.report()["status"] == "interrupted"


@pytest.mark.long
def test_a_stop_at_an_epochs_end_resumes_bit_for_bit(project, tmp_path):
    whole = Project(tmp_path / "whole")
    whole.train(*RANDOM_HALF)
    project.order(faulty.crash, step=12)
    project.train(*RANDOM_HALF, "checkpoint.every=epoch", status=1)
    project.resume()
    assert project.events("started")[-1]["step"] == 8
    torch.testing.assert_close(project.weights(), whole.weights(), rtol=0, atol=0)
    assert history(project) == history(whole)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Give a config"),
        (["train.yaml", "--auto-resume"], "needs --run-dir"),
        (["--resume", "nowhere"], "holds no run"),
        (["train.yaml", "--resume", "run"], "only KEY=VALUE"),
        (["train.yaml", "optimizer.lrr=1"], "lrr"),
        (["train.yaml", "distributed.workers=[cuda:99]"], "cuda:99"),
        (["train.yaml", "--run-dir", "job.py"], "Cannot use job.py"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(project, arguments, complaint):
    before = set(project.folder.iterdir())
    assert complaint in run_mpt("train", *arguments, cwd=project.folder, status=2).stderr
    assert set(project.folder.iterdir()) == before

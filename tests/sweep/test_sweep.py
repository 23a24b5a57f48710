import json
import signal
from pathlib import Path

import pytest
from rich.console import Console
from safetensors.torch import load_file

from mpt.config import dump_config
from mpt.errors import InputError
from mpt.launch.run_folder.source_files import record_listed_files
from mpt.sweep.grid import plan_trials
from mpt.sweep.inputs import InputFiles
from mpt.sweep.sweep import Sweep
from mpt.worker.heartbeat import SCRATCH_VARIABLE, Heartbeat, WorkerFiles
from mpt_cli.views.sweep import live_table
from tests.support import faulty
from tests.support.cli import Command, read_events, run_mpt, wait_until
from tests.support.project import Project, assert_plain_loops_weights
from tests.support.run_fixtures import inspect  # noqa: F401
from tests.support.scripted_run import ScriptedRun


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


def scripted_sweep(project, *arguments):
    """Three trials whose val_f1 and val_loss disagree, and the last of which failed with the best of both."""
    trials = plan_trials(project.folder / "train.yaml", ["optimizer.lr=0.1,0.2,0.3", *arguments])
    for trial, loss, f1, status in zip(
        trials, (1, 2, 0), (0.5, 0.7, 1), ("completed", "completed", "failed"), strict=True
    ):
        run = ScriptedRun(project.folder / "sweep" / trial.name).start().train(50).validate(loss, val_f1=f1)
        run.train(100).validate(3, val_f1=0.1).end(status)
        run.folder.config.write_text(dump_config(trial.config))
    return Sweep(trials, project.folder / "sweep")


@pytest.mark.parametrize(("metric", "best"), [("val_loss", "lr=0.1"), ("val_f1", "lr=0.2")])
def test_checkpoint_best_ranks_the_completed_trials(project, metric, best):
    result = scripted_sweep(project, f"checkpoint.best.metric={metric}").as_json()
    assert result["best"] == str(project.folder / "sweep" / best)
    assert [trial["status"] for trial in result["trials"]] == ["completed", "completed", "waiting"]


def test_the_live_table_fits_and_puts_running_trials_first(project):
    sweep = scripted_sweep(project)
    sweep.trials[2].status = "running"
    with (console := Console(width=80)).capture() as captured:
        console.print(live_table(sweep, height=5))
    header, first, second, counts = (line.split() for line in captured.get().splitlines())
    assert (header[0], header[-1], first[:2]) == ("optimizer.lr", "val_loss", ["0.3", "running"])
    assert second == ["0.1", "completed", "cpu", "100/100", "0:10", "1"]
    assert counts == ["2", "completed,", "1", "running"]


def test_inspect_run_lists_the_keys_that_differ(project, inspect):  # noqa: F811
    header, *rows = inspect(scripted_sweep(project).folder).splitlines()
    assert header.split()[:3] == ["run", "status", "optimizer.lr"]
    assert sorted(row.split()[2] for row in rows) == ["0.1", "0.2", "0.3"]


def test_trials_of_another_config_are_not_mixed_in(project):
    folder = scripted_sweep(project).folder
    with pytest.raises(InputError, match="another seed"):
        Sweep(plan_trials(project.folder / "train.yaml", ["optimizer.lr=0.1,0.4", "seed=5"]), folder)


def files_sweep(project, *arguments):
    """A sweep over files, with its first two trials recorded as trained."""
    (project.folder / "data").mkdir()
    for name in ("data/a.jsonl", "data/b.jsonl", "other.jsonl", "start.safetensors"):
        (project.folder / name).write_text(f"{name} 1")
    settings = ["data.train=data", "model.init_from=start.safetensors", *arguments]
    sweep = scripted_sweep(project, *settings)
    inputs = InputFiles(sweep.folder)
    for each in sweep.trials:
        inputs.record(each.trial.name, each.trial.config)
    grid = ["optimizer.lr=0.1,0.2,0.4", *settings]
    return lambda: Sweep(plan_trials(project.folder / "train.yaml", grid), sweep.folder)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("data/b.jsonl", "data.train"),
        ("data/new.jsonl", "data.train"),
        ("start.safetensors", "model.init_from"),
        ("job.py", "job.py"),
    ],
)
def test_trials_of_other_files_are_not_mixed_in(project, file, name):
    reopen = files_sweep(project)
    (project.folder / "data/a.jsonl").touch()  # the content counts, and not the time
    waiting = (opened := reopen()).trials[2]
    (project.folder / file).write_text("changed = 2")
    with pytest.raises(InputError, match=f"another {name}"):
        reopen()
    waiting.start(opened.workers[0])
    assert waiting.poll() and waiting.status == "failed" and f"{name} changed while" in waiting.error


def test_trials_of_other_images_behind_a_table_are_not_mixed_in(project):
    reopen = files_sweep(project)
    (image := project.folder / "a.png").write_text("one")
    first = reopen().trials[0]
    record_listed_files(first.folder, first.trial.config, {"data.train": [str(image)]})
    reopen()
    image.write_text("two")
    with pytest.raises(InputError, match=r"another data\.train"):
        reopen()


def test_new_trials_of_an_earlier_sweep_take_its_defaults(project):
    folder, file = scripted_sweep(project).folder, project.folder / "train.yaml"
    file.write_text(file.read_text().replace(", batch_size: 12", ""))
    trials = Sweep(plan_trials(file, ["optimizer.lr=0.1,0.4"]), folder).trials
    assert [each.trial.config.train.batch_size for each in trials] == [12, 12]


def test_a_credential_never_names_a_trial(project):
    with pytest.raises(InputError, match="holds a credential"):
        plan_trials(project.folder / "train.yaml", ["model.args.api_key=first-one,second-one"])


@pytest.mark.long
def test_a_trial_whose_code_read_other_samples_is_not_ranked(project):
    code, count = project.folder / "job.py", project.folder / "count"
    code.write_text(code.read_text() + "\ndef counted():\n    return samples(int(open('count').read()))\n")
    arguments = ("train.yaml", "data.train=job.py:counted", "--run-dir", "sweep", "--json")
    for samples, values in (("96", "0.1,0.2"), ("48", "0.1,1e-6")):
        count.write_text(samples)
        result = json.loads(run_mpt("sweep", *arguments, f"optimizer.lr={values}", cwd=project.folder).stdout)
    assert result["best"].endswith("lr=1e-6") and "not ranked" in result["trials"][0]["error"]


def test_a_failed_trial_does_not_end_it_and_each_trial_is_an_ordinary_run(project):
    arguments = ("train.yaml", "model.args.width=-1,8", "distributed.workers=[cpu,cpu]", "--run-dir", "sweep")
    result = json.loads(run_mpt("sweep", *arguments, "--json", cwd=project.folder).stdout)
    broken, whole = result["trials"]
    assert (broken["status"], broken["overrides"]) == ("failed", {"model.args.width": -1})
    assert "negative dimension" in broken["error"]
    assert (whole["status"], whole["run"]) == ("completed", result["best"]) and whole["final"][
        "train_loss"
    ] > 0
    assert_plain_loops_weights(load_file(project.folder / result["best"] / "model.safetensors"))


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_same_line_goes_on_after_an_interruption(project, number):
    arguments = ("sweep", "train.yaml", "seed=1,2", "--run-dir", "sweep")
    held, first = project.order(faulty.wait, step=5), project.folder / "sweep/seed=1"
    with Command(*arguments, cwd=project.folder) as command:
        command.wait_until(held.exists)
        files = WorkerFiles(Path(command.worker(0).environ()[SCRATCH_VARIABLE]), 0)
        command.wait_until(lambda: read_events(first, "steps"))
        command.process.send_signal(number)
        wait_until(lambda: Heartbeat(files.heartbeat).stop_signal)
        held.unlink()
        command.wait(130 if number == signal.SIGINT else -number)
        wait_until(lambda: not command.processes())
    assert not (project.folder / "sweep/seed=2").exists()
    assert "best by train_loss" in run_mpt(*arguments, cwd=project.folder).stdout
    assert [event["step"] > 0 for event in read_events(first, "started")] == [False, True]
    for run in (first, project.folder / "sweep/seed=2"):
        assert_plain_loops_weights(load_file(run / "model.safetensors"))
    assert "started on" not in run_mpt(*arguments, cwd=project.folder).stdout

import contextlib
import csv
import io
import json
import os

import pytest

from mpt.errors import InputError
from mpt.launch.run_folder.lock import locked
from mpt.runs import events
from mpt.runs.reports.write import write_reports
from tests.support.cli import Command, run_mpt
from tests.support.scripted_run import SCALER, ScriptedRun, falling


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_is_the_report_file_and_has_the_promised_fields(scripted, inspect):
    scripted.start().train(100, lambda step: float("nan") if step == 99 else 2.0, scaler=SCALER, skipped={99})
    scripted.validate(float("inf"), val_accuracy=0.5).end()
    write_reports(scripted.folder)
    report = strict(inspect(scripted.folder.path, "--json"))
    assert report == strict(scripted.folder.report.read_text())
    expected = {"format": 1, "status": "completed", "policy": "balanced", "steps": 100, "skipped_steps": 1}
    expected |= {"samples": 6400, "train_seconds": 10.0, "samples_per_second": 640.0, "scaler": SCALER}
    assert {key: report[key] for key in expected} == expected
    assert report["final"] == {
        "train_loss": 2.0,
        "val_loss": None,
        "val_accuracy": 0.5,
        "val_perplexity": None,
    }
    assert isinstance(report["scaler"]["overflow_steps"], int)
    worker = {"rank": 1, "device": "cpu", "precision": "fp32", "samples": 3200, "compute_seconds": 9.0}
    assert report["workers"][1].items() >= (worker | {"wait_seconds": 0.2, "sync_seconds": 0.5}).items()
    assert sum(report["workers"][1]["seconds"].values()) == pytest.approx(10 + 3 + 0.5 + 0.25)


def test_a_run_that_failed_before_training_has_both_reports(scripted, inspect):
    scripted.end("failed", 1, message="Rank 1 raised KeyError", rank=1, traceback="net.py, line 3")
    write_reports(scripted.folder)
    report = strict(scripted.folder.report.read_text())
    assert (report["status"], report["steps"], report["scaler"], report["workers"]) == ("failed", 0, None, [])
    assert report["findings"][0].items() >= {"severity": "error", "rank": 1}.items()
    assert "net.py, line 3" in scripted.folder.report_html.read_text()
    assert "net.py, line 3" in inspect(scripted.folder.path)


def test_the_outcome_comes_before_the_evidence(scripted, inspect):
    scripted.start(sync_delay=0.02).train(
        60, scale=lambda step: 2.0**step, scaler=SCALER, tokens=6000, anchor=4
    )
    scripted.emit(events.Note(severity="warning", code="x", message="Too hot.", fix="a.b=1"))
    scripted.emit(events.Saved(step=60, name="step-60")).end("interrupted", 130)
    output = inspect(scripted.folder.path)
    expected = [
        "interrupted  60 of 100 steps",
        "1k tokens/s",
        "sync_delay 20 ms",
        "Too hot.",
        "try: a.b=1",
        "Loss\n",
    ]
    expected += [
        "Loss scale",
        "310 MiB",
        "share 1",
        "4 → 4",
        "Where 9.8 s went",
        "torch 2.13.0",
        "train --resume",
    ]
    places = [output.index(words) for words in expected]
    assert places == sorted(places)


@pytest.fixture
def two_runs(tmp_path):
    """The same curve, but the second takes twice as long a step and stops halfway."""
    for name, seconds, steps, age in (("quick", 0.1, 200, 0), ("slow", 0.2, 100, 100)):
        config = {"optimizer": {"lr": seconds, "name": "adamw"}}
        run = (
            ScriptedRun(tmp_path / "runs" / name, name, config)
            .start(steps)
            .train(steps, step_seconds=seconds)
            .end()
        )
        for path in (run.folder.worker_events, run.folder.launcher_events):
            os.utime(path, (1e9 - age, 1e9 - age))
    return tmp_path / "runs" / "quick", tmp_path / "runs" / "slow"


def test_a_comparison_gives_the_differing_keys_and_the_time_to_the_same_loss(two_runs, inspect, tmp_path):
    compared = strict(inspect(*two_runs, "--json", "--html", tmp_path / "out" / "both.html"))
    assert compared["config_differences"] == {"optimizer.lr": [0.1, 0.2]}
    assert compared["time_to_loss"]["seconds"] == pytest.approx([10, 20], rel=0.1)
    assert compared["time_to_loss"]["target"] == pytest.approx(falling(95), abs=0.03)
    for text in (inspect(*two_runs), (tmp_path / "out" / "both.html").read_text()):
        assert "optimizer.lr" in text and "(2.00×)" in text and "optimizer.name" not in text


def test_validation_decides_the_race_where_every_run_has_a_curve(tmp_path, inspect):
    for name, losses in (("a", [4, 2, 1]), ("b", [5, 4, 3])):
        run = ScriptedRun(tmp_path / name).start(30)
        for step, loss in zip((10, 20, 30), losses, strict=True):
            run.train(step).validate(loss)
    race = strict(inspect(tmp_path / "a", tmp_path / "b", "--json"))["time_to_loss"]
    assert race == {"metric": "val_loss", "target": 3, "seconds": [1.5, 3]}


def test_a_folder_of_runs_is_a_table_and_no_folder_is_the_newest_run(
    two_runs, inspect, tmp_path, monkeypatch
):
    (tmp_path / "runs" / "notes.txt").touch()
    monkeypatch.chdir(tmp_path)
    assert [line.split()[:2] for line in inspect("runs").splitlines()[1:]] == [
        ["slow", "completed"],
        ["quick", "completed"],
    ]
    assert strict(inspect("--json"))["name"] == "quick"


def test_csv_has_every_step_and_keeps_names_as_text(tmp_path, inspect, two_runs):
    ScriptedRun(tmp_path / "=1+1").start().train(5).validate(2.5, **{"@sum, all": 1})
    rows = list(csv.DictReader(io.StringIO(inspect(two_runs[0], tmp_path / "=1+1", "--csv"))))
    assert [(int(row["step"]), float(row["loss"])) for row in rows[:200]] == [
        (s, falling(s)) for s in range(1, 201)
    ]
    assert rows[-1].items() >= {"run": "'=1+1", "val_loss": "2.5", "'@sum, all": "1", "scale": ""}.items()
    assert inspect(two_runs[0], "--csv").startswith("step,seconds,loss,lr,grad_norm,scale,skipped\n1,0.1,")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: no such folder"),
        (["."], "is not a run folder"),
        (["run/config.yaml"], "is a file"),
        ([], "no run under runs/"),
        (["../run", "--json", "--csv"], "give one of them"),
        (["../run", "../run", "--follow"], "watches one run"),
        (["../run", "--html", "."], "cannot write"),
    ],
)
def test_bad_usage_is_explained(scripted, inspect, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "empty" / "run").mkdir(parents=True)
    (tmp_path / "empty" / "run" / "config.yaml").touch()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(InputError, match=message):
        inspect(*arguments)


def test_follow_shows_a_run_until_it_is_found_dead(scripted):
    scripted.start().train(20)
    launcher = contextlib.ExitStack()
    launcher.enter_context(locked(scripted.folder))
    with launcher, Command("inspect-run", scripted.folder.path, "--follow") as command:
        command.wait_until(lambda: "step 20/100" in command.output)
        scripted.train(50)
        command.wait_until(lambda: "step 50/100" in command.output)
        launcher.close()
        assert "dead  50 of 100 steps" in command.wait().stdout


def test_it_never_imports_torch_and_prints_in_any_locale(scripted, tmp_path):
    scripted.start().train(100).end()
    environment = {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "ascii"}
    done = run_mpt("inspect-run", scripted.folder.path, "--html", tmp_path / "page.html", env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and "torch" not in imported
    assert "completed" in done.stdout

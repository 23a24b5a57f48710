import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpt.errors import InputError
from mpt.launch.run_folder.lock import locked
from mpt.runs import events
from mpt.runs.findings import find_all
from mpt.runs.load import RunFollower, load_run
from mpt.runs.reports.json_report import build_report
from mpt.runs.series import Series, thin
from mpt.runs.table import columns
from tests.support.scripted_run import ScriptedRun, falling


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_work_lost_past_a_resumed_checkpoint_counts_once(scripted):
    scripted.start(100).train(40).validate(2.0).train(70, loss=lambda step: 9.0).validate(9.0)
    scripted.emit(events.Note(severity="error", code="non-finite", message="lost", step=65)).end("failed", 1)
    scripted.launcher.write(events.Note(severity="warning", code="restart", message="it crashed", step=70))
    scripted.start(100, step=40)
    assert load_run(scripted.folder.path).step == 40

    scripted.train(100).validate(1.0).end()
    run = load_run(scripted.folder.path)
    assert run.series["step"].tolist() == list(range(1, 101))
    assert run.series["loss"].tolist() == [falling(step) for step in range(1, 101)]
    assert [event.step for event in run.validations] == [40, 100]
    assert [note.code for note in run.notes] == ["restart"]
    assert (run.status, run.launches) == ("completed", 2)


def test_a_resume_on_fewer_workers_keeps_the_work_of_those_that_left(pool, tmp_path):
    config = {"model": "tests.support.toys:mlp", "data": {"train": "tests.support.toys:points"}}
    config["train"] = {"batch_size": 10, "steps": 20}
    pool.train(config | {"distributed": {"workers": 3, "policy": "ddp"}}, tmp_path / "run", stop_after=8)
    pool.train(config | {"distributed": {"workers": 1}}, tmp_path / "run", resume=True)

    run = load_run(tmp_path / "run")
    report = build_report(run)
    assert run.series["step"].tolist() == list(range(1, 21))
    assert [worker["active"] for worker in report["workers"]] == [True, False, False]
    assert sum(worker["samples"] for worker in report["workers"]) == report["samples"] == 200
    for worker in report["workers"]:
        assert sum(worker["seconds"].values()) == pytest.approx(report["wall_seconds"])


def test_a_run_is_alive_only_while_its_lock_is_held(scripted):
    scripted.start().train(30)
    with locked(scripted.folder):
        assert load_run(scripted.folder.path).status == "running"
    run = load_run(scripted.folder.path)
    assert (run.status, run.dead, run.step) == ("failed", True, 30)
    assert find_all(run)[0].code == "dead"


def test_damage_gives_what_can_be_known_with_a_note(scripted):
    scripted.start().train(30)
    append(scripted.folder.worker_events, b'\x00\xff\n{"event":"steps","step":"many"}\n')
    scripted.train(50).end("interrupted", 130)
    append(scripted.folder.worker_events, b'{"event":"progress","step":6')
    run = load_run(scripted.folder.path)
    assert (run.step, len(run.series)) == (50, 50)
    assert [finding.message for finding in find_all(run)] == [
        "events/workers.jsonl has 2 damaged line(s), which were passed over.",
        "events/workers.jsonl ends in a torn line, which was passed over.",
    ]


@pytest.mark.parametrize("lost", ["worker_events", "launcher_events", "config"])
def test_any_one_file_may_be_missing(scripted, inspect, tmp_path, lost):
    scripted.start().train(100).end()
    path = getattr(scripted.folder, lost)
    path.unlink()
    assert f"{path.name} is missing" in inspect(scripted.folder.path, "--html", tmp_path / "page.html")


def test_a_half_written_line_is_read_once_it_is_whole(scripted):
    scripted.start().train(10)
    follower = RunFollower(scripted.folder, None)
    line = b'{"event":"validated","step":10,"seconds":1,"metrics":{"val_loss":2}}\n'
    append(scripted.folder.worker_events, line[:30])
    list(follower.poll())
    append(scripted.folder.worker_events, line[30:])
    assert [event.metrics for event in follower.poll()] == [{"val_loss": 2}]


def test_unknown_events_and_fields_and_an_editors_changes_are_passed_over(scripted):
    scripted.start().train(20).end()
    path = scripted.folder.worker_events
    lines = [json.loads(line) | {"novel": [1]} for line in path.read_text().splitlines()]
    lines.insert(1, {"event": "teleported", "step": "far"})
    path.write_text("".join(json.dumps(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    run = load_run(scripted.folder.path)
    assert (run.started.total_steps, run.step, run.gaps) == (100, 20, [])


def test_a_newer_format_is_refused_by_name(scripted):
    append(scripted.folder.launcher_events, b'{"event":"launched","format":7}\n')
    with pytest.raises(InputError, match="format 7, and this mpt reads format 1"):
        load_run(scripted.folder.path)


def test_the_table_puts_validation_at_its_steps(scripted):
    scripted.start().train(10).validate(2.0, val_accuracy=0.5).train(20)
    table = columns(load_run(scripted.folder.path))
    assert table["step"].tolist() == list(range(1, 21))
    assert np.flatnonzero(np.isfinite(table["val_loss"])).tolist() == [9]
    assert table["val_accuracy"][9] == 0.5


def test_a_scalar_may_come_late_and_have_any_name():
    series = Series()
    for step, scalars in enumerate([{}, {"kl": [0.5], "step": [7.0]}, {"kl": [None]}], 1):
        series.extend(
            events.Steps(step=[step], seconds=[0], loss=[1], lr=[1], grad_norm=[1], scalars=scalars)
        )
    np.testing.assert_equal(series["kl"], [np.nan, 0.5, np.nan])
    np.testing.assert_equal(series["train_step"], [np.nan, 7, np.nan])
    assert series["step"].tolist() == [1, 2, 3]


def test_a_bounded_run_keeps_its_spikes_its_mean_and_its_last_totals(tmp_path):
    spikes = {3, 5_001, 17_777, 39_000}
    noise = np.random.default_rng(0).exponential(size=40_001).tolist()
    scripted = ScriptedRun(tmp_path).start(40_000, workers=1)
    scripted.train(40_000, lambda step: 99.0 if step in spikes else noise[step], flush=20, skipped={1234})
    run = load_run(tmp_path, row_limit=4096)
    assert len(run.series) <= 4096 and len(run.history) <= 600
    assert set(run.series["step"][run.series["loss"] == 99]) == spikes
    assert run.series["step"][run.series["skipped"] > 0].tolist() == [1234]
    assert run.series.even("loss")[1].mean() == pytest.approx(1, abs=0.2)
    assert run.progress.step == 40_000
    assert np.diff([event.step for event in run.history]).max() < 400


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_extremes_of_every_stretch(values, buckets):
    x, y = np.arange(len(values), dtype=float), np.array(values)
    kept = thin(x, y, buckets)
    assert len(kept) <= 2 * buckets + 2
    for index, value in enumerate(values):
        near = y[kept[np.abs(kept - index) <= len(values) / buckets + 1]]
        assert near.min() <= value <= near.max()

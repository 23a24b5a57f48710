import numpy as np
import pytest

from mpt.runs.load import load_run
from mpt.runs.reports import write
from tests.support.scripted_run import ScriptedRun, falling

LIMIT = 4096


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "REPORT_ROWS", LIMIT)
    scripted = ScriptedRun(tmp_path / "run").start(20_000)
    scripted.train(10_000, falling, 0.02, 100)
    scripted.end()
    return scripted


def columns(run):
    series = load_run(run.folder.path, LIMIT).series
    return [*(series[name] for name in series.names), *series.even("loss")]


def test_the_kept_series_is_the_one_that_the_events_give(run):
    fresh = columns(run)
    write.write_reports(run.folder)
    assert run.folder.thinned.exists()
    np.testing.assert_equal(columns(run), fresh)


def test_it_is_ignored_once_the_events_grow(run):
    write.write_reports(run.folder)
    run.train(10_100, falling, 0.02, 100)
    assert columns(run)[0][-1] == 10_100


def test_a_damaged_one_is_ignored(run):
    fresh = columns(run)
    write.write_reports(run.folder)
    run.folder.thinned.write_bytes(run.folder.thinned.read_bytes()[:999])
    np.testing.assert_equal(columns(run), fresh)

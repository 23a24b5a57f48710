"""Released fields of report.json stay. Lines are only added to the list."""

import json
from pathlib import Path

from mpt.runs.load import load_run
from mpt.runs.reports.json_report import build_report, strict_json
from tests.promises.test_stored_runs import fields
from tests.support import sandbox

RELEASED = set(Path(__file__).with_name("report-fields.txt").read_text().splitlines())


def test_no_released_field_is_gone(pool, tmp_path):
    sandbox.write_project(tmp_path)
    config = sandbox.CONFIG | {"train": {"steps": 2, "batch_size": 16, "eval_at_start": True}}
    run = pool.train(config | {"precision": {"mode": "fp16"}}, tmp_path / "run")
    sandbox.close_run(run, "completed", 0)
    report = json.loads(strict_json(build_report(load_run(run.folder))))
    assert len(RELEASED) > 50
    assert not RELEASED - fields(report)

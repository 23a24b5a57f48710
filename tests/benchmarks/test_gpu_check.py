"""The plumbing of scripts/gpu-check, on the CPU."""

import json
import math
import os
import subprocess
import time

import psutil
import pytest

from benchmarks.gpu_check.recipe import Trained
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.session import ROOT, Check, Result, Session, run_checks
from benchmarks.gpu_check.training import Training, compare
from tests.support.hardware import CUDA_130, RTX_4090, host


def gpu_check(out, *arguments):
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", "--out", out, *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    return (
        done.returncode,
        json.loads((out / "gpu-check.json").read_text()),
        (out / "gpu-check.md").read_text(),
    )


def session(folder, seconds=60, precisions=("fp32",)):
    return Session(["cpu"], frozenset(precisions), folder, time.monotonic() + seconds, rehearsal=True)


def test_without_a_gpu_it_fails_and_still_leaves_both_files(tmp_path):
    status, report, markdown = gpu_check(tmp_path)
    assert (status, report["passed"]) == (1, False)
    assert "| a usable GPU | failed |" in markdown


@pytest.mark.long
def test_a_rehearsal_runs_every_kind_of_check(tmp_path):
    status, report, markdown = gpu_check(tmp_path, "--rehearse")
    checks = {check["name"]: check for check in report["checks"]}
    assert status == 0, markdown
    assert "says nothing of any GPU" in markdown
    for name in ("llama fp32", "resnet fp32", "two workers on one card"):
        assert checks[name]["figures"]["loss_gap"] < 1e-3
    assert checks["parity"]["status"] == "passed"


def test_a_crash_a_hang_and_the_deadline_each_cost_only_their_own_check(tmp_path):
    child = "import subprocess; p = subprocess.Popen(['sleep', '60']); print(p.pid, flush=True); p.wait()"
    checks = [
        Check("crashes", lambda s: s.python("-c", "raise SystemExit('a | b')")),
        Check("raises", lambda s: 1 / 0),
        Check("works", lambda s: Result("passed", s.python("-c", "print('fine')"))),
        Check("hangs", lambda s: s.python("-c", child)),
        Check("too late", pytest.fail),
    ]
    results = dict(run_checks(checks, session(tmp_path, seconds=3)))
    assert [each.status for each in results.values()] == ["failed", "failed", "passed", "failed", "not run"]
    orphans = [each for each in psutil.process_iter() if each.pid == int(results["hangs"].output)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(orphans, 0.5)[1])

    Report(host(CUDA_130, RTX_4090), False, results).write(tmp_path)
    markdown = (tmp_path / "gpu-check.md").read_text()
    assert "Failed: 3 failed, 1 passed, 1 not run." in markdown
    assert "RTX 4090 (24 GiB, sm_89)" in markdown and "\n    a | b" in markdown


def test_checks_that_do_not_apply_are_skipped_and_alone_are_no_pass(tmp_path):
    checks = [Check("bf16", Training("llama", "bf16")), Check("DDP", Training("llama", "half", "all"))]
    results = dict(run_checks(checks, session(tmp_path)))
    assert {each.status for each in results.values()} == {"skipped"}
    assert not Report(host(CUDA_130), False, results).passed


@pytest.mark.parametrize(
    ("ours", "plain", "status"),
    [
        ([4, 3, 2.02, 1], [4, 3, 2, 1], "passed"),
        ([4, 3, 2.5, 1], [4, 3, 2, 1], "failed"),
        ([4, 3, math.nan, 1], [4, 3, 2, 1], "failed"),
        ([4, 4, 4, 4], [4, 4, 4, 4], "failed"),
    ],
    ids=["close", "apart", "nan", "nothing-learnt"],
)
def test_the_loss_curves_decide_and_speed_is_reported(ours, plain, status):
    result = compare(Trained(ours, [9, 10, 12, 14], 0), Trained(plain, [0, 1, 2, 3], 0), 0.01, alone=True)
    assert (result.status, result.figures["speed_ratio"]) == (status, 0.5)
    assert "target 0.98" in result.summary

"""Run folders that a release wrote open, whole, in every later one. The fixtures are never edited."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cli import read_report, run_mpt
from tests.support.oracle import assert_weights, in_order, plain_loop

RUNS = ["together", "apart"]  # ddp in fp32; el-che in fp16. Each took one epoch of five steps


@pytest.fixture
def project(tmp_path):
    """A copy of the fixture, which was written in /project."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "project")
    for config in folder.glob("*/config.yaml"):
        config.write_text(config.read_text().replace("/project", str(folder)))
    return folder


def fields(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in fields(item, prefix)}
    if isinstance(value, dict):
        return {f for key, item in value.items() for f in {prefix + key, *fields(item, f"{prefix}{key}.")}}
    return set()


@pytest.mark.parametrize("run", RUNS)
def test_it_is_inspected(project, run):
    then = read_report(project / run)
    now = json.loads(run_mpt("inspect-run", run, "--json", cwd=project).stdout)
    assert fields(then) <= fields(now)
    for key in "status", "policy", "steps", "samples", "final", "scaler":
        assert now[key] == then[key]


def test_it_is_exported(project):
    run_mpt("export", "together", "out.pt", "--checkpoint", "latest", cwd=project)
    assert_weights(torch.load(project / "out.pt"), load_file(project / "together/model.safetensors"), 0)


def test_it_resumes_to_a_plain_loops_weights(project):
    run_mpt("train", "--resume", "together", "train.epochs=2", "distributed.workers=1", cwd=project)
    job = runpy.run_path(str(project / "job.py"))
    torch.manual_seed(0)
    model = job["net"]()
    model[0].bias.requires_grad_(False)
    plain_loop(model, job["samples"](), in_order(40, 8), torch.optim.SGD(model.parameters(), 0.1, 0.9))
    assert_weights(load_file(project / "together/model.safetensors"), model)


def test_local_steps_resume_with_their_scalers(project):
    before = read_report(project / "apart")["scaler"]["total_steps"]
    run_mpt("train", "--resume", "apart", "train.epochs=2", cwd=project)
    report = read_report(project / "apart")
    assert (report["status"], report["steps"], report["samples"]) == ("completed", 10, 80)
    assert report["scaler"]["total_steps"] >= before + 5

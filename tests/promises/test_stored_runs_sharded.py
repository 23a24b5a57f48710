"""A run that a release wrote before there was sharding resumes under it."""

import runpy

import pytest
import torch
from safetensors.torch import load_file

from tests.promises.test_stored_runs import project  # noqa: F401
from tests.support.cli import read_report, run_mpt
from tests.support.oracle import assert_weights, in_order, plain_loop
from tests.support.sharded import needs_fsdp


@pytest.mark.parametrize("sharding", ["optimizer", pytest.param("full", marks=needs_fsdp)])
def test_it_resumes_sharded_to_a_plain_loops_weights(project, sharding):  # noqa: F811
    run_mpt(
        "train", "--resume", "together", "train.epochs=2", f"distributed.sharding={sharding}", cwd=project
    )
    assert read_report(project / "together")["sharding"] == sharding
    job = runpy.run_path(str(project / "job.py"))
    torch.manual_seed(0)
    model = job["net"]()
    model[0].bias.requires_grad_(False)
    plain_loop(model, job["samples"](), in_order(40, 8), torch.optim.SGD(model.parameters(), 0.1, 0.9))
    assert_weights(load_file(project / "together/model.safetensors"), model)

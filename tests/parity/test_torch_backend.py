import json

import pytest
import torch
from typer.testing import CliRunner

from mpt.devices.errors import InvalidDevice, InvalidValue
from mpt.parity import torch_backend
from mpt.parity.checks import Checker
from mpt.parity.ops import OPS, Op
from mpt.parity.run import run_parity
from mpt_cli.main import app


def faulty(fault):
    """A matmul whose weight passes through `fault` everywhere but in the float64 reference."""
    return Op("matmul", lambda x, w: x @ (w if w.dtype == torch.float64 else fault(w)), OPS[0].shapes)


def verdicts(op, precision):
    return [check.passed for check in torch_backend.check_op(Checker("torch", "cpu", "", precision), op)]


def test_every_op_passes_forward_and_backward_in_every_precision():
    result = CliRunner().invoke(app, ["parity", "--backend", "cpu", "--repeats", "1", "--json"])
    checks = json.loads(result.stdout)["checks"]
    assert result.exit_code == 0, [check for check in checks if not check["passed"]]
    assert all(0 < check["max_abs_err"] < check["tolerance"] for check in checks)
    ops = ["matmul", "conv2d", "attention", "layer-norm", "batch-norm", "softmax", "cross-entropy"]
    cases = {"vae-mini", *(f"{op}-{way}" for op in ops for way in ("forward", "backward"))}
    for precision in ("fp32", "bf16", "fp16"):
        assert cases <= {check["case"] for check in checks if check["precision"] == precision}


def test_fp32_that_is_really_computed_with_ten_bits_fails():
    assert verdicts(faulty(lambda w: w.half().float()), "fp32") == [False, False]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_fault_in_one_gradient_alone_fails_the_backward_check(precision):
    def inflate_gradient(w):
        w.register_hook(lambda gradient: gradient * 1.1)
        return w

    assert verdicts(faulty(inflate_gradient), precision) == [True, False]


def test_a_kernel_that_raises_fails_its_check_and_the_command(monkeypatch):
    def crash(w):
        raise RuntimeError("illegal instruction [/bold]")

    monkeypatch.setattr(torch_backend, "OPS", [faulty(crash)])
    monkeypatch.setattr(torch_backend, "standard_cases", list)
    result = CliRunner().invoke(app, ["parity", "--backend", "cpu"], env={"COLUMNS": "200"})
    assert result.exit_code == 1
    assert "illegal instruction [/bold]" in result.stdout and "6 of 6 checks failed" in result.stdout


@pytest.mark.parametrize(("backend", "kind"), [("cuda:99", InvalidDevice), ("opengl", InvalidValue)])
def test_a_backend_that_is_not_there_is_refused(backend, kind):
    with pytest.raises(kind):
        run_parity(backend)


@pytest.mark.cuda
def test_a_real_gpu_passes():
    results = run_parity("cuda:0")
    assert results.passed, [check for check in results.checks if not check.passed]

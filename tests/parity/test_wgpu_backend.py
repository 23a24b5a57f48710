"""These need an adapter, and fail without one. Debian's mesa-vulkan-drivers gives one without a GPU."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from mpt.parity import kernels as kernels_module
from mpt.parity import wgpu_backend
from mpt.parity.block import reference
from mpt.parity.cases import fixed_case, large_dispatch_case, large_mean_case, random_case
from mpt.parity.checks import Checker
from mpt.parity.kernels import CHUNK, WORKGROUP_SIZE, Kernels, shader_source
from mpt_cli.main import app

COMMAND = ["parity", "--backend", "wgpu", "--repeats", "1", "--json"]


@pytest.fixture(scope="module")
def device():
    return wgpu_backend.open_device(wgpu_backend.find_adapters()[0])


@pytest.fixture(scope="module", params=["fp32", "fp16"])
def kernels(request, device):
    if request.param == "fp16" and "shader-f16" not in device.features:
        pytest.skip("the adapter has no f16")
    return Kernels(device, request.param)


def check(kernels, block):
    precision = "fp32" if kernels.dtype == np.float32 else "fp16"
    rounded = block.with_tensors(lambda array: array.astype(kernels.dtype))
    return Checker("wgpu", "", "", precision).check_block(rounded, kernels.run_block)


def sabotage(monkeypatch, shader, right, wrong):
    assert right in shader_source(shader)
    monkeypatch.setattr(
        kernels_module,
        "shader_source",
        lambda name: shader_source(name).replace(right, wrong) if name == shader else shader_source(name),
    )


def test_the_command_passes_every_case_and_names_the_adapter():
    result = CliRunner().invoke(app, COMMAND)
    checks = {(check["case"], check["precision"]): check for check in json.loads(result.stdout)["checks"]}
    assert result.exit_code == 0, checks
    fixed = checks["vae-mini", "fp32"]
    assert (fixed["backend"], fixed["tolerance"], fixed["passed"]) == ("wgpu", 1e-5, True)
    assert 0 < fixed["max_abs_err"] < 1e-5
    assert any(name in fixed["name"] for name in ("Vulkan", "Metal", "D3D12"))
    assert checks["mean-1000", "fp32"]["passed"] and checks["large-dispatch", "fp32"]["passed"]
    assert 8 * math.prod(large_dispatch_case().convolved_shape) > 65535 * WORKGROUP_SIZE


def test_random_shapes_are_within_tolerance(kernels):
    blocks = [random_case(seed) for seed in range(100, 125)]
    assert any(math.prod(block.convolved_shape) % 2 for block in blocks)
    assert [result for block in blocks if not (result := check(kernels, block)).passed] == []


def test_a_group_of_one_value_gives_beta(kernels):
    block = dataclasses.replace(fixed_case(), stride=(2, 2, 2), groups=2)
    expected = block.beta / (1 + np.exp(-block.beta))
    np.testing.assert_allclose(kernels.run_block(block)[0, :, 0, 0, 0], expected, atol=1e-5)


def test_a_group_with_more_chunks_than_threads_is_merged_whole(kernels):
    ramp = np.linspace(-3, 3, CHUNK * 35).reshape(1, 1, 35, 32, -1)
    block = dataclasses.replace(large_dispatch_case(), name="ramp", input=ramp)
    assert math.prod(block.convolved_shape) > CHUNK * WORKGROUP_SIZE
    assert check(kernels, block).passed


def test_a_mean_of_1000_survives_a_real_convolution(device):
    block = random_case(1)
    block = dataclasses.replace(block, input=block.input + 1000, padding=(0, 0, 0), groups=len(block.weight))
    assert reference(block).condition > 500
    assert check(Kernels(device, "fp32"), block).passed


def test_every_shader_works_when_its_dispatch_is_folded_into_two_dimensions(device):
    block = random_case(0)
    wide = dataclasses.replace(block, input=np.resize(block.input, (37, *block.input.shape[1:])))
    # Even the smallest dispatch, of one workgroup a row, is folded and overshoots.
    assert check(Kernels(device, "fp32", max_workgroups=36), wide).passed


@pytest.mark.parametrize(
    ("shader", "right", "wrong", "block"),
    [
        ("conv3d", "f32(bias[channel])", "f32(bias[0])", fixed_case()),
        ("conv3d", " * p.stride", "", random_case(1)),
        ("norm_silu", "/ row.count", "/ (row.count - 1.0)", fixed_case()),
        # E[x²] − E[x]². The max() keeps the compiler from cancelling the terms.
        (
            "norm_silu",
            "row.squares / row.count",
            "max(row.squares / row.count + row.mean * row.mean, p.eps) - row.mean * row.mean",
            large_mean_case(),
        ),
        ("common", "id.y * grid.x + id.x", "id.x + 0u * grid.x", large_dispatch_case()),
    ],
    ids=["bias", "stride", "unbiased-variance", "unstable-variance", "one-dimension"],
)
def test_a_wrong_kernel_fails(device, monkeypatch, shader, right, wrong, block):
    if block.name == "large-dispatch" and device.limits["max-compute-workgroups-per-dimension"] > 65535:
        pytest.skip("one dimension is enough on this adapter")
    sabotage(monkeypatch, shader, right, wrong)
    result = check(Kernels(device, "fp32"), block)
    assert not result.passed and result.max_abs_err > result.tolerance


@pytest.mark.parametrize("wrong", ["% p.in_size", "does not compile"])
def test_a_wrong_kernel_makes_the_command_exit_1(monkeypatch, wrong):
    sabotage(monkeypatch, "upsample", "/ 2u", wrong)
    monkeypatch.setattr(wgpu_backend, "standard_cases", list)
    monkeypatch.setattr(wgpu_backend, "large_dispatch_case", fixed_case)
    result = CliRunner().invoke(app, COMMAND)
    assert result.exit_code == 1
    assert {check["passed"] for check in json.loads(result.stdout)["checks"]} == {False}


@pytest.mark.skipif(sys.platform != "linux", reason="hides Vulkan's drivers")
def test_without_an_adapter_it_says_how_to_get_one(tmp_path):
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    command = [sys.executable, "-c", "from mpt_cli.main import main; main()", *COMMAND]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "mesa-vulkan-drivers" in done.stderr and "Traceback" not in done.stderr

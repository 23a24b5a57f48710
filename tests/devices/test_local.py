import json

import pytest
import torch
from typer.testing import CliRunner

from mpt.devices import local, speed, survey
from mpt.devices.discovery import installed_build
from mpt.devices.errors import DeviceRuntimeError, InvalidDevice, OutOfMemory
from mpt.devices.probe import probe
from mpt_cli.main import app
from mpt_cli.views.devices import print_survey
from tests.support.hardware import CUDA_130, GTX_1060, host

CPU = torch.device("cpu")


def test_the_build_read_from_disk_is_the_one_that_torch_reports():
    assert installed_build().version == probe().build.version == torch.__version__


def test_an_absent_gpu_is_a_typed_error():
    absent = torch.device("cuda", torch.cuda.device_count())
    with pytest.raises(InvalidDevice):
        local.device_for(absent).activate(tf32=False)
    with pytest.raises(InvalidDevice):
        local.device_for(absent).describe()


def test_torchs_failures_are_told_apart():
    with pytest.raises(OutOfMemory, match="cpu"), local.typed_errors(CPU):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(DeviceRuntimeError), local.typed_errors(CPU):
        torch.ones(2) @ torch.ones(3)
    assert local.is_out_of_memory(torch.OutOfMemoryError("any text"))
    assert not local.is_out_of_memory(ValueError("CUDA out of memory"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_set_so_that_both_of_torchs_interfaces_can_read_it(allowed):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    with local.tf32_allowed(allowed):
        assert matmul.allow_tf32 is cudnn.allow_tf32 is allowed
        assert [part.fp32_precision == "tf32" for part in (matmul, cudnn.conv, cudnn.rnn)] == [allowed] * 3
    assert (matmul.allow_tf32, cudnn.allow_tf32) == before


def test_the_memory_gauge_sees_an_allocation():
    gauge = local.device_for(CPU)
    before, _ = gauge.used_memory()
    block = torch.ones(2**25)
    now, peak = gauge.used_memory()
    assert before + block.nbytes // 2 < now <= peak


def test_devices_prints_one_json_value_with_measured_speeds():
    result = CliRunner().invoke(app, ["devices", "--json"])
    assert result.exit_code == 0
    cpu, *gpus = json.loads(result.stdout)["devices"]
    assert (cpu["device"], cpu["usable"], len(gpus)) == ("cpu", True, torch.cuda.device_count())
    assert cpu["memory_bytes"] > 2**28
    assert all(0 < cpu["matmul_gflops"][name] < 1e6 for name in ("fp32", "bf16", "fp16"))


def test_a_stall_in_every_matmul_does_not_end_the_measurement_early(monkeypatch):
    monkeypatch.setattr(speed, "_seconds", lambda matrix, _: 0.03 + 2 * len(matrix) ** 3 / 1e9)
    assert 0.8 < speed.matmul_gflops(CPU, "fp32") < 1


def test_an_unusable_gpu_is_explained_and_a_failed_measurement_is_reported(monkeypatch, capsys):
    def gflops(device, precision):
        assert device == CPU
        if precision == "fp16":
            raise RuntimeError("no kernel [/bold]")
        return 1234.0

    monkeypatch.setattr(survey, "matmul_gflops", gflops)
    print_survey(survey.survey(host(CUDA_130, GTX_1060)))
    shown = capsys.readouterr().out
    assert "fp32 1,234" in shown
    assert "fp16 could not be measured: device runtime error: cpu: no kernel [/bold]" in shown
    assert "Unusable: it has compute capability 6.1" in shown


@pytest.mark.cuda
def test_a_real_gpu_is_described_measured_and_gauged():
    inventory, device = probe(), torch.device("cuda:0")
    local.device_for(device).activate(tf32=False)
    info = local.device_for(device).describe()
    assert (info.uuid, inventory.gpus[0].failure) == (inventory.gpus[0].uuid, None)
    assert info.native_bf16 == torch.cuda.is_bf16_supported(including_emulation=False)
    assert survey.survey(inventory).devices[1].matmul_gflops["fp32"] > 100
    held = torch.ones(2**20, device=device)
    assert local.device_for(device).used_memory()[0] == torch.cuda.memory_allocated(device) >= held.nbytes
    with pytest.raises(OutOfMemory), local.typed_errors(device):
        torch.empty(2 * info.memory_bytes, dtype=torch.uint8, device=device)

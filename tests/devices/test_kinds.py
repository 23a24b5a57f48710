import pytest
import torch

from mpt.devices import kinds
from mpt.devices.errors import InvalidDevice, InvalidValue
from mpt.devices.local import Device, device_for
from mpt.devices.selection import require_device
from mpt.engine.clock import Clock, clock_for
from mpt.precision.mode import Precision
from tests.support.hardware import CUDA_130, host


class Xpu(Device):
    def native_halves(self):
        return frozenset({"bf16"})


def test_a_new_kind_of_device_is_one_class_and_one_entry(monkeypatch):
    with pytest.raises(InvalidValue, match='write "cpu" or "cuda:N"'):
        require_device("xpu", host(CUDA_130))
    monkeypatch.setitem(kinds.KINDS, "xpu", kinds.Kind(f"{__name__}:Xpu"))
    name = require_device("XPU", host(CUDA_130))
    device = device_for(name)
    assert (name, type(device), device.is_host) == ("xpu:0", Xpu, False)
    assert device.is_native(torch.bfloat16) and not device.is_native(torch.float16)
    assert not Precision("fp16", name).emulated
    assert type(clock_for(torch.device(name))) is Clock


def test_a_device_of_an_unlisted_kind_is_taken_neither_for_the_cpu_nor_for_cuda():
    device = device_for("meta")
    assert not device.is_host and device.new_stream() is None
    with pytest.raises(InvalidDevice, match="does not train on meta"):
        device.describe()


@pytest.mark.parametrize(
    ("device", "release", "inherited", "grows"),
    [
        ("cuda:1", "6.8.0", {}, True),
        ("cpu", "6.8.0", {}, False),
        ("cuda:0", "6.6.87.2-microsoft-standard-WSL2", {}, False),
        ("cuda:0", "6.8.0", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, False),
        ("cuda:0", "6.8.0", {"PYTORCH_CUDA_ALLOC_CONF": ""}, False),
    ],
)
def test_a_gpu_gets_expandable_segments_where_they_work(monkeypatch, device, release, inherited, grows):
    monkeypatch.setattr("platform.release", lambda: release)
    added = kinds.kind_of(device).environment(inherited)
    assert added == ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if grows else {})

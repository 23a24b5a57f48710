"""The real probe, in a real subprocess, against a package that stands in for a CUDA build of torch."""

import subprocess
import sys

import pytest

from mpt.devices import discovery
from mpt.devices.discovery import discover
from mpt.devices.selection import select_devices
from tests.support.hardware import CPU_ONLY, CUDA_130, write_tree

TWO_CARDS = """
import pathlib, types, warnings
with open(pathlib.Path(__file__).with_name("imports"), "a") as log:
    log.write("x")
print("a library's banner, without a newline", end="")
__version__ = "2.13.0+cu130"
version = types.SimpleNamespace(cuda="13.0", hip=None)
cards = [
    types.SimpleNamespace(name="RTX 5060 Ti", major=12, minor=0, total_memory=16, uuid="new"),
    types.SimpleNamespace(name="GTX 1060", major=6, minor=1, total_memory=6, uuid="old"),
]
cuda = types.SimpleNamespace(
    is_available=lambda: True,
    get_arch_list=lambda: ["sm_75", "sm_120"],
    device_count=lambda: 2,
    get_device_properties=cards.__getitem__,
    DeferredCudaCallError=LookupError,
)
def ones(count, device):
    assert device == "cuda:0"
    return types.SimpleNamespace(sum=lambda: types.SimpleNamespace(item=lambda: float(count)))
"""


@pytest.fixture
def install_torch(tmp_path, monkeypatch):
    def install(changes=""):
        write_tree(tmp_path, {"torch/__init__.py": TWO_CARDS + changes})
        return tmp_path / "torch/imports"

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("MPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(discovery, "installed_build", lambda: CUDA_130)
    return install


def test_torch_is_asked_once_for_each_setting_of_the_visible_devices(install_torch, monkeypatch):
    imports = install_torch()
    inventory = discover()
    assert [(gpu.uuid, gpu.compute_capability) for gpu in inventory.gpus] == [
        ("new", (12, 0)),
        ("old", (6, 1)),
    ]
    assert select_devices("auto", inventory)[0] == ["cuda:0"]
    assert discover() == inventory and imports.read_text() == "x"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert discover().visible_devices == "1,0" and imports.read_text() == "xx"


def test_a_card_that_was_busy_is_tried_again(install_torch):
    install_torch("def ones(count, device): raise RuntimeError('CUDA error: busy\\nmore text')")
    assert discover().gpus[0].failure == "CUDA error: busy"
    install_torch()
    assert discover().gpus[0].failure is None


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ("cuda.is_available = lambda: warnings.warn('driver is too old')", "driver is too old"),
        ("raise ImportError('no libcudnn.so.9')", "ImportError: no libcudnn.so.9"),
        ("import os; os._exit(9)", "the probe ended with status 9"),
    ],
)
def test_a_broken_installation_is_described_not_raised(install_torch, changes, failure):
    install_torch(changes)
    inventory = discover()
    assert (inventory.gpus, inventory.failure) == ((), failure)


def test_a_driver_that_hangs_is_given_up_on(install_torch, monkeypatch):
    install_torch("import time; time.sleep(60)")
    monkeypatch.setattr(discovery, "PROBE_TIMEOUT_SECONDS", 0.2)
    assert "no answer" in discover().failure


def test_a_cpu_build_is_not_asked_yet_the_cards_are_found(install_torch, monkeypatch, tmp_path):
    imports = install_torch()
    monkeypatch.setattr(discovery, "installed_build", lambda: CPU_ONLY)
    slots = {"01:00.0/class": "0x030000", "01:00.1/class": "0x040300"}  # a card, and its HDMI audio
    write_tree(
        tmp_path / "sys/bus/pci/devices", slots | {"01:00.0/vendor": "0x10de", "01:00.1/vendor": "0x10de"}
    )
    assert discover(root=tmp_path).cards == ("an NVIDIA card at PCI 01:00.0",)

    driver = {
        "version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 2025",
        "gpus/01:00.0/information": "Model: \t\t Tesla T4\nIRQ: 11\n",
    }
    write_tree(tmp_path / "proc/driver/nvidia", driver)
    inventory = discover(root=tmp_path)
    assert (inventory.cards, inventory.driver) == (("Tesla T4",), "580.65.06")
    assert not imports.exists()


def test_the_launchers_side_never_imports_torch():
    code = (
        "import sys; from mpt.devices import backend, cores, discovery, selection;"
        "discovery.discover(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("fault", "said"), [("os._exit(11)", "status 11"), ("raise RuntimeError('fell off the bus')", "fell off")]
)
def test_a_card_that_crashes_the_probe_loses_no_other(install_torch, fault, said):
    install_torch(
        "import os\n"
        "def properties(index):\n"
        f"    if index == 1: {fault}\n"
        "    return cards[index]\n"
        "cuda.get_device_properties = properties"
    )
    devices, [warning] = select_devices("auto", discover())
    assert devices == ["cuda:0"] and "Skipping cuda:1" in warning and said in warning


@pytest.mark.parametrize(
    ("system", "slot", "vendor", "said"),
    [
        ("Darwin", "0000:00:02.0", "0x0", "Apple's GPU"),
        ("Linux", "0000:03:00.0", "0x8086", "an Intel GPU"),
        ("Linux", "0000:03:00.0", "0x1002", "A ROCm build"),
        ("Linux", "0000:00:02.0", "0x8086", None),
    ],
)
def test_training_on_the_cpu_beside_another_makers_gpu_is_said(
    monkeypatch, tmp_path, system, slot, vendor, said
):
    monkeypatch.setattr(discovery, "installed_build", lambda: CPU_ONLY)
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    write_tree(tmp_path / "sys/bus/pci/devices" / slot, {"class": "0x030000", "vendor": vendor})
    devices, warnings = select_devices("auto", discover(root=tmp_path))
    assert devices == ["cpu"] and [said in each for each in warnings] == [True] * bool(said)

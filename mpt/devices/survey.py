"""Everything that `mpt devices` shows."""

import importlib.util
import os
import shutil
from dataclasses import dataclass, field

import torch

from mpt.devices import local
from mpt.devices.advice import explain, precision_advice
from mpt.devices.capabilities import Capability, cpu_capabilities, gpu_capabilities
from mpt.devices.cores import core_budget
from mpt.devices.errors import DeviceError
from mpt.devices.inventory import Build, Gpu, Inventory
from mpt.devices.speed import matmul_gflops
from mpt.devices.support import gpu_native_precisions, why_unusable


@dataclass
class DeviceReport:
    device: str
    name: str
    memory_bytes: int
    usable: bool = True
    problem: str | None = None  # why it is not usable
    compute_capability: str | None = None
    threads: int | None = None  # that the CPU's speeds were measured with
    capabilities: dict[str, Capability] = field(default_factory=dict)
    matmul_gflops: dict[str, float] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)


@dataclass
class Survey:
    devices: list[DeviceReport]
    torch: Build
    driver: str | None
    cuda_visible_devices: str | None
    advice: list[str]


def survey(inventory: Inventory) -> Survey:
    """Describe and measure the CPU and each GPU. This takes about a second a device."""
    devices = [_cpu_report(), *(_gpu_report(gpu, inventory) for gpu in inventory.gpus)]
    return Survey(devices, inventory.build, inventory.driver, inventory.visible_devices, explain(inventory))


def _cpu_report() -> DeviceReport:
    cpu = local.device_for("cpu")
    info, native = cpu.describe(), cpu.native_halves()
    has_compiler = any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++")))
    report = DeviceReport("cpu", info.name, info.memory_bytes, threads=core_budget())
    report.capabilities = cpu_capabilities(native, has_compiler=has_compiler)
    threads = torch.get_num_threads()
    torch.set_num_threads(core_budget())
    try:
        _measure(report, native)
    finally:
        torch.set_num_threads(threads)
    return report


def _gpu_report(gpu: Gpu, inventory: Inventory) -> DeviceReport:
    problem = why_unusable(gpu, inventory.build)
    report = DeviceReport(gpu.device, gpu.name, gpu.memory_bytes, usable=problem is None, problem=problem)
    report.compute_capability = "{}.{}".format(*gpu.compute_capability)
    has_triton = importlib.util.find_spec("triton") is not None
    report.capabilities = gpu_capabilities(gpu, inventory, has_triton=has_triton)
    if report.usable:
        _measure(report, gpu_native_precisions(gpu.compute_capability, gpu.amd_chip))
    return report


def _measure(report: DeviceReport, native: frozenset[str]) -> None:
    device = torch.device(report.device)
    tf32 = ["tf32"] if report.capabilities["tf32"].support == "yes" else []
    for precision in ("fp32", *tf32, "bf16", "fp16"):
        try:
            with local.typed_errors(device):
                report.matmul_gflops[precision] = matmul_gflops(device, precision)
        except DeviceError as error:
            report.advice.append(f"{precision} could not be measured: {error}")
    report.advice += precision_advice(report.matmul_gflops, native)

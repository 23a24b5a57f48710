"""The parity block on each adapter that wgpu finds."""

import contextlib

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from mpt.devices.errors import InitializationFailed, InvalidDevice
from mpt.parity.cases import large_dispatch_case, standard_cases
from mpt.parity.checks import Check, Checker, Results
from mpt.parity.kernels import Kernels

_BACKENDS = ("Vulkan", "Metal", "D3D12")


def find_adapters() -> list[wgpu.GPUAdapter]:
    # Looking for OpenGL prints errors on a machine without a desktop. This raises if wgpu is already in use.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    adapters = [one for one in wgpu.gpu.enumerate_adapters_sync() if one.info["backend_type"] in _BACKENDS]
    if not adapters:
        raise InvalidDevice(
            "wgpu found no Vulkan, Metal or DX12 adapter. Install your GPU's Vulkan driver or, on Debian or "
            "Ubuntu, one that runs on the CPU: apt install mesa-vulkan-drivers"
        )
    return adapters


def open_device(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    try:
        return adapter.request_device_sync(required_features=sorted(adapter.features & {"shader-f16"}))
    except (wgpu.GPUError, RuntimeError) as error:
        raise InitializationFailed(f"wgpu could not open {adapter.info['device']}: {error}") from error


def check_adapter(adapter: wgpu.GPUAdapter, label: str, repeats: int = 1) -> Results:
    info = adapter.info
    name = f"{info['device']}, through {info['backend_type']} ({info['description']})"
    device = open_device(adapter)
    results = Results()
    for precision in ("fp32", "fp16"):
        if precision == "fp16" and "shader-f16" not in device.features:
            results.skipped.append(f"fp16 on {name}, which lacks shader-f16")
            continue
        results.checks += check_cases(
            Checker("wgpu", label, name, precision, repeats), Kernels(device, precision)
        )
    return results


def check_cases(checker: Checker, kernels: Kernels) -> list[Check]:
    cases = [*standard_cases(), large_dispatch_case()]
    rounded = (case.with_tensors(lambda array: array.astype(kernels.dtype)) for case in cases)
    return [checker.check_block(block, kernels.run_block) for block in rounded]

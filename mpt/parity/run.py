"""From the name of a backend to its checks. Each backend is imported only if it is asked for."""

import importlib.util
import re

from mpt.devices.discovery import discover
from mpt.devices.errors import DeviceError, InitializationFailed, InvalidValue
from mpt.devices.selection import require_device, select_devices
from mpt.extras import install_command
from mpt.parity.checks import Results


def run_parity(backend: str = "torch", repeats: int = 1) -> Results:
    """A backend that is named and cannot run raises a `DeviceError`; under "all" it is listed as skipped."""
    backend = backend.strip().lower()
    if not re.fullmatch(r"all|torch|wgpu|cpu|cuda(:\d+)?", backend):
        raise InvalidValue(f"unknown backend {backend!r}; choose torch, cpu, cuda:N, wgpu or all")
    parts = [] if backend == "wgpu" else _torch_results(backend, repeats)
    if backend in ("wgpu", "all"):
        try:
            parts += _wgpu_results(repeats)
        except DeviceError as error:
            if backend == "wgpu":
                raise
            parts.append(Results(skipped=[str(error)]))
    return Results(
        [check for part in parts for check in part.checks],
        [reason for part in parts for reason in part.skipped],
    )


def _torch_results(backend: str, repeats: int) -> list[Results]:
    inventory = discover(refresh=True)
    if backend in ("torch", "all"):
        found, skipped = select_devices("auto", inventory)
        devices = list(dict.fromkeys(["cpu", *found]))
    else:
        devices, skipped = [require_device(backend, inventory)], []

    from mpt.parity.torch_backend import check_device

    return [Results(skipped=skipped), *(check_device(device, repeats) for device in devices)]


def _wgpu_results(repeats: int) -> list[Results]:
    if importlib.util.find_spec("wgpu") is None:
        raise InitializationFailed(f"wgpu is not installed. Run: {install_command('wgpu')}")

    from mpt.parity.wgpu_backend import check_adapter, find_adapters

    return [check_adapter(adapter, f"adapter:{i}", repeats) for i, adapter in enumerate(find_adapters())]

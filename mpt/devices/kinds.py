"""The table of the kinds of device. It needs no torch, so the launcher reads it too."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """What must be known of a kind of device before torch is imported."""

    implementation: str  # its subclass of `mpt.devices.local.Device`, as "module:Class"
    is_host: bool = False  # it computes on the host's cores, in the host's memory
    # Given the user's environment variables, those to add for a worker on such a device.
    environment: Callable[[Mapping[str, str]], dict[str, str]] = lambda inherited: {}


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def _cuda_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the setting that lets torch's allocator grow its segments, unless the user has settings.

    Rows have a new length in every pass, and would fragment segments of a fixed size. WSL2's driver lacks
    the calls that growing needs.
    """
    if is_wsl() or any(f"PYTORCH_{name}ALLOC_CONF" in inherited for name in ("", "CUDA_", "HIP_")):
        return {}
    return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


KINDS = {
    "cpu": Kind("mpt.devices.cpu:Cpu", is_host=True),
    "cuda": Kind("mpt.devices.cuda:Cuda", environment=_cuda_environment),
}
_OTHER = Kind("mpt.devices.local:Device")


def kind_of(device: object) -> Kind:
    """Return the entry for a `torch.device`, or for a name such as "cuda:1"."""
    return KINDS.get(str(device).partition(":")[0], _OTHER)


def is_host(device: object) -> bool:
    """Return whether a `torch.device`, or the device of this name, is the host's own CPU."""
    return kind_of(device).is_host

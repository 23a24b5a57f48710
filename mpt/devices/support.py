"""Which torch builds run on which GPUs, and which precisions are native. Pure functions."""

import re
from collections.abc import Mapping, Sequence

from mpt.devices.inventory import Build, ComputeCapability, Gpu, Inventory

# The official x86-64 wheels that torch 2.13 and 2.14 share, from torch.cuda.PYTORCH_RELEASES_CODE_CC.
# Only advice comes from this table: whether a GPU is usable depends on the installed build's own list.
OFFICIAL_BUILDS = {
    "12.6": ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"),
    "13.0": ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    "13.2": ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
}
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
_LAST_RELEASES = {"12.6": "torch<2.15"}  # later ones have no wheel for that CUDA


def has_kernels_for(capability: ComputeCapability, architectures: Sequence[str]) -> bool:
    """NVIDIA's rules: a binary runs on later chips of its own generation, and PTX on any later chip."""
    for architecture in architectures:
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)):
            continue
        built = (int(match[2]), int(match[3]))
        if match[4] == "a":
            runs = capability == built
        elif match[1] == "sm" or match[4] == "f":
            runs = capability[0] == built[0] and capability >= built
        else:
            runs = capability >= built
        if runs:
            return True
    return False


def official_builds_for(*gpus: Gpu) -> list[str]:
    """The CUDA versions whose official wheel runs all of these GPUs."""
    return [
        cuda
        for cuda, architectures in OFFICIAL_BUILDS.items()
        if all(has_kernels_for(gpu.compute_capability, architectures) for gpu in gpus)
    ]


def cuda_versions(builds: Sequence[str]) -> str:
    """Return these CUDA versions in words, each with the releases of torch that have it, if not all do."""
    named = (f"{each} (`{_LAST_RELEASES[each]}`)" if each in _LAST_RELEASES else each for each in builds)
    return f"CUDA {' or '.join(named)}"


def lacks_kernels(gpu: Gpu, build: Build) -> bool:
    if build.hip or not build.architectures or gpu.failure:
        return False
    return not has_kernels_for(gpu.compute_capability, build.architectures)


def why_unusable(gpu: Gpu, build: Build) -> str | None:
    """The reason, with what to do about it, or None for a usable GPU."""
    if lacks_kernels(gpu, build):
        major, minor = gpu.compute_capability
        if builds := official_builds_for(gpu):
            advice = f"Install a torch built for {cuda_versions(builds)}: {INSTALL_PAGE}"
        else:
            advice = f"Look for a build that has them at {INSTALL_PAGE}, or build torch from source"
        return (
            f"it has compute capability {major}.{minor}, and torch {build.version} has kernels only for "
            f"{', '.join(build.architectures)}. {advice}"
        )
    if gpu.failure:
        return f"a trial kernel failed ({gpu.failure}). See in nvidia-smi whether another process holds it"
    return None


def why_no_gpus(inventory: Inventory) -> str:
    """Why torch sees no GPU, with what to do about it."""
    build, cards = inventory.build, ", ".join(inventory.cards)
    if inventory.other_gpus and not cards and not build.hip:
        found = " and ".join(inventory.other_gpus)
        advice = f". A ROCm build of torch may run AMD's: {INSTALL_PAGE}" if "AMD" in found else ""
        return f"this machine has {found}, and mpt trains only on GPUs that torch calls `cuda`{advice}"
    if not build.has_gpu_support:
        if cards:
            return (
                f"this machine has {cards}, but torch {build.version} is a CPU-only build. "
                f"Install a CUDA build: {INSTALL_PAGE}"
            )
        return f"no NVIDIA GPU was found, and torch {build.version} is a CPU-only build"
    if inventory.hides_every_gpu:
        return f"CUDA_VISIBLE_DEVICES={inventory.visible_devices!r} hides every GPU. Unset it to use them"
    if cards and not inventory.driver:
        return f"this machine has {cards}, but NVIDIA's driver is not loaded. Install it, then try nvidia-smi"
    if inventory.failure:
        return (
            f"CUDA did not start ({inventory.failure}). Check that nvidia-smi works, "
            f"and that the driver is new enough for torch {build.version}"
        )
    if inventory.visible_devices is not None:
        return f"CUDA_VISIBLE_DEVICES={inventory.visible_devices!r} names no GPU of this machine"
    if cards:
        return f"this machine has {cards}, but torch sees none. In a container, pass the GPUs in (--gpus all)"
    return "no GPU was found"


def gpu_native_precisions(capability: ComputeCapability, amd_chip: str | None = None) -> frozenset[str]:
    """Return the half types that a GPU has instructions for. `amd_chip` is a name such as "gfx90a"."""
    if amd_chip is not None:  # bf16 came with CDNA, and with RDNA 3
        has_bf16 = re.match(r"gfx(908|90a|9[4-9]\w|1[1-9]\w\w)\b", amd_chip)
        return frozenset({"fp16", "bf16"} if has_bf16 else {"fp16"})
    first = {"fp16": (5, 3), "bf16": (8, 0)}
    return frozenset(name for name, since in first.items() if capability >= since)


def cpu_native_precisions(flags: Mapping[str, object]) -> frozenset[str]:
    """The half types that a CPU can multiply, given torch.cpu.get_capabilities()."""
    instructions = {
        "bf16": ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
        "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return frozenset(name for name, needs in instructions.items() if any(map(flags.get, needs)))

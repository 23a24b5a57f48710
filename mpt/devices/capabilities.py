"""What a device can do, each with a hint. Pure functions of described hardware."""

from dataclasses import dataclass
from typing import Literal

from mpt.devices.inventory import Gpu, Inventory
from mpt.devices.support import gpu_native_precisions, why_unusable

Support = Literal["yes", "no", "native", "emulated"]

_PROFILER_HINT = "`mpt train --profile` writes a trace of a few steps"


@dataclass(frozen=True)
class Capability:
    support: Support
    hint: str


def gpu_capabilities(gpu: Gpu, inventory: Inventory, *, has_triton: bool) -> dict[str, Capability]:
    amd = inventory.build.hip is not None
    version = gpu.compute_capability
    native = gpu_native_precisions(version, gpu.amd_chip)
    usable = sum(why_unusable(other, inventory.build) is None for other in inventory.gpus)
    # The GTX 16 series is Turing with the tensor cores left out.
    tensor_cores = not amd and version >= (7, 0) and "GTX 16" not in gpu.name
    nvidia_only = "an NVIDIA feature"
    since = "CDNA and RDNA 3" if amd else "compute capability 8.0"

    if "fp16" not in native:
        fp16 = Capability("emulated", "saves memory, but is computed in fp32")
    elif version == (6, 1) and not amd:
        fp16 = Capability("native", "saves memory, but this chip's fp16 arithmetic is very slow")
    else:
        fp16 = Capability("native", "needs loss scaling, which mpt does")
    return {
        "fp16": fp16,
        "bf16": Capability("native", "fp32's range, so no loss scaling")
        if "bf16" in native
        else Capability("emulated", f"native from {since}; `auto` does not pick it here"),
        "tf32": _either(
            not amd and version >= (8, 0),
            "off unless `precision.tf32: true`; rounds the inputs of fp32 matmuls to 10 bits",
            nvidia_only if amd else "needs compute capability 8.0",
        ),
        "tensor_cores": _either(
            tensor_cores,
            "keep layer widths to multiples of 8",
            nvidia_only if amd else "half precision will be little or no faster",
        ),
        "multi_gpu": _either(usable > 1, f"{usable} usable GPUs, one worker each", "no second usable GPU"),
        "streams": Capability("yes", "batches are copied on a side stream"),
        **_compiled(amd or version >= (7, 0), has_triton),
        "profiler": Capability("yes", _PROFILER_HINT),
    }


def cpu_capabilities(native: frozenset[str], *, has_compiler: bool) -> dict[str, Capability]:
    gpu_only = Capability("no", "GPUs only")
    return {
        "fp16": Capability("native", "needs loss scaling, which mpt does")
        if "fp16" in native
        else Capability("emulated", "slower than fp32; good for rehearsing overflow and loss scaling"),
        "bf16": Capability("native", "fp32's range, so no loss scaling")
        if "bf16" in native
        else Capability("emulated", "slower than fp32; good for seeing what bf16's rounding does"),
        "tf32": gpu_only,
        "tensor_cores": gpu_only,
        "multi_gpu": Capability("no", "several CPU workers can share the cores: `distributed.workers: 2`"),
        "streams": gpu_only,
        "kernel_fusion": _either(
            has_compiler, "`train.compile: true`", "`train.compile` needs a C++ compiler, such as g++"
        ),
        "cuda_graphs": gpu_only,
        "profiler": Capability("yes", _PROFILER_HINT),
    }


def _compiled(new_enough: bool, has_triton: bool) -> dict[str, Capability]:
    """mpt reaches both fusion and CUDA graphs through torch.compile, which needs Triton."""
    lack = "Triton is not installed" if new_enough else "Triton needs compute capability 7.0"
    works = new_enough and has_triton
    return {
        "kernel_fusion": _either(works, "`train.compile: true`", lack),
        "cuda_graphs": _either(works, "`train.compile: reduce-overhead`", lack),
    }


def _either(supported: bool, if_so: str, if_not: str) -> Capability:
    return Capability("yes", if_so) if supported else Capability("no", if_not)

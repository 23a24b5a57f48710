"""A worker's own device: what it is, switching to it, and its memory."""

import contextlib
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from mpt.devices.attention import avoid_math_attention
from mpt.devices.cores import memory_budget
from mpt.devices.errors import DeviceRuntimeError, InitializationFailed, InvalidDevice, OutOfMemory
from mpt.devices.support import cpu_native_precisions, gpu_native_precisions

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Of a card's free memory under WSL2, this much is left to CUDA's libraries, NCCL and Windows.
WSL_RESERVE_BYTES = 768 * 2**20

NO_CUDNN_ENGINE = "unable to find an engine to execute this computation"
# Only torch's CUDA allocator raises OutOfMemoryError; the other allocators raise a RuntimeError.
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "HIP error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    # torch tries cuDNN's convolution engines in turn, and hides each one's failure to get a workspace.
    NO_CUDNN_ENGINE,
)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    uuid: str | None  # None for the CPU
    memory_bytes: int
    native_bf16: bool
    native_fp16: bool
    native_tf32: bool = False


def describe(device: torch.device) -> DeviceInfo:
    if device.type == "cuda":
        _require_present(device)
        gpu = torch.cuda.get_device_properties(device)
        native = gpu_native_precisions((gpu.major, gpu.minor), hip=torch.version.hip is not None)
        tf32 = torch.version.hip is None and gpu.major >= 8
        return DeviceInfo(gpu.name, str(gpu.uuid), gpu.total_memory, "bf16" in native, "fp16" in native, tf32)
    flags = torch.cpu.get_capabilities()
    native = cpu_native_precisions(flags)
    name = flags.get("cpu_name") or flags["architecture"]
    return DeviceInfo(name, None, memory_budget(), "bf16" in native, "fp16" in native)


def activate(device: torch.device, tf32: bool) -> None:
    """Make `device` this process's own. Call it before the first tensor, stream or NCCL group."""
    if device.type != "cuda":
        return
    _require_present(device)
    try:
        torch.cuda.set_device(device.index or 0)
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise InitializationFailed(f"{device}: {error}\n`mpt devices` says which GPUs work.") from error
    # Left alone, torch rounds fp32 convolutions to TF32, but not matmuls.
    _set_tf32(matmul=tf32, cudnn=tf32)
    gpu = torch.cuda.get_device_properties(device)
    avoid_math_attention((gpu.major, gpu.minor))
    if "microsoft" in platform.release().lower():
        _forbid_spilling(device)


def _forbid_spilling(device: torch.device) -> None:
    """Make a full card raise under WSL2, whose driver would go on in host memory, many times slower."""
    free, total = torch.cuda.mem_get_info(device)
    room = max(free - WSL_RESERVE_BYTES, free // 2) + torch.cuda.memory_reserved(device)
    torch.cuda.set_per_process_memory_fraction(room / total, device)


def seed_device(device: torch.device, seed: int, rnn_dropout: bool = False) -> None:
    """Seed a GPU's generator, and only with `rnn_dropout` the dropout state of cuDNN's RNNs.

    After `torch.cuda.manual_seed`, the next such RNN waits for the device and builds that state again. The
    request for it is a flag on the generator, and `graphsafe_get_state` gives another one on the same state.
    """
    if device.type == "cuda" and rnn_dropout:
        torch.cuda.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].graphsafe_get_state().manual_seed(seed)


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    before = (
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    )
    _set_tf32(matmul=allowed, cudnn=allowed)
    try:
        yield
    finally:
        _set_tf32(*before)


def _set_tf32(matmul: bool, cudnn: bool) -> None:
    # These setters keep torch's two sets of switches in step. After setting `fp32_precision` alone, reading
    # `allow_tf32` raises, and torch itself reads it in cudnn.flags() and when it compiles a convolution.
    torch.backends.cuda.matmul.allow_tf32 = matmul
    torch.backends.cudnn.allow_tf32 = cudnn


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError | OutOfMemory):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


@contextlib.contextmanager
def typed_errors(device: torch.device) -> Iterator[None]:
    """Turn what torch raises inside into `OutOfMemory` or `DeviceRuntimeError`, naming the device."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        kind = OutOfMemory if is_out_of_memory(error) else DeviceRuntimeError
        first_line = str(error).strip().partition("\n")[0]
        raise kind(f"{device}: {first_line}") from error


class MemoryGauge:
    """Tensor memory on a GPU, or this process's resident memory on the CPU. Never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()

    def read(self) -> tuple[int, int]:
        """Bytes now, and at the peak."""
        if self._device.type == "cuda":
            # memory_allocated() and max_memory_allocated() would each flatten and sort all the statistics.
            statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
            allocated = statistics.get("allocated_bytes", {}).get("all", {})
            return allocated.get("current", 0), allocated.get("peak", 0)
        now = self._process.memory_info().rss
        return now, max(now, peak_resident_bytes())


def peak_resident_bytes() -> int:
    import resource  # which Windows lacks, where the precision library imports this module

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _require_present(device: torch.device) -> None:
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InvalidDevice(f"{device} was asked for, but torch sees {count} GPUs. `mpt devices` says why.")

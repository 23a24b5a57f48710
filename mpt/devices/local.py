"""`Device`, the one interface through which mpt uses a CPU or a GPU, and the errors that devices raise."""

import contextlib
import functools
import gc
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from mpt.devices.errors import DeviceRuntimeError, InvalidDevice, OutOfMemory
from mpt.devices.kinds import is_host, kind_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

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


class Device:
    """One device. A kind of device is a subclass, listed in `mpt.devices.kinds.KINDS`.

    The defaults here suit a device that has no streams and no allocator of its own.
    """

    logits_block = 2**26  # logits that the chunked head makes at a time: enough to keep a GPU busy
    largest_matmul = 8192  # the side of the largest square product with which its speed is measured
    profiler_activities: tuple[str, ...] = ("CPU",)  # names in `torch.profiler.ProfilerActivity`
    has_varlen_attention = False  # whether torch's attention over samples of unlike lengths may run here
    fuses_rms_norm = False  # whether `F.rms_norm` is one kernel
    runs_triton = False
    collectives = "gloo"  # the best torch.distributed backend between devices of this kind

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_host = is_host(device)

    def describe(self) -> DeviceInfo:
        raise InvalidDevice(f"mpt does not train on {self.torch_device}. `mpt devices` lists what is here.")

    def native_halves(self) -> frozenset[str]:
        """Return which of "bf16" and "fp16" the device has instructions for."""
        return frozenset()

    def is_native(self, dtype: torch.dtype) -> bool:
        """Return whether the device has instructions for this dtype."""
        return all(name in self.native_halves() for name in ("bf16", "fp16") if DTYPES[name] == dtype)

    def emulates(self, dtype: torch.dtype) -> bool:
        """Return whether mpt computes this dtype's matrix products in fp32 here, for lack of instructions."""
        return False

    def compute_units(self) -> int:
        """Return a rough measure of speed among devices of one kind: threads, or multiprocessors."""
        return 1

    def why_not_compile(self) -> str | None:
        """Return why `torch.compile` cannot work here, or None if it can."""
        return None

    def activate(self, tf32: bool) -> None:
        """Make the device this process's own. Call it before the first tensor, stream or process group."""

    def as_current(self) -> AbstractContextManager[Any]:
        """Return a context in which a thread other than the main one may use the device."""
        return contextlib.nullcontext()

    def seed(self, seed: int, rnn_dropout: bool = False) -> None:
        """Seed the device's own generator, if it has one beside the host's."""

    def fork_rng(self) -> AbstractContextManager[Any]:
        """Return a context that puts torch's generators, the host's and the device's, back on exit."""
        return torch.random.fork_rng([])

    def synchronize(self) -> None:
        """Wait until the device has done all the work that it was given."""

    def record_event(self) -> Any:
        """Return a timing event at the end of the queued work, or None if work is never queued."""
        return None

    def new_stream(self) -> Any:
        """Return a stream whose work runs beside the current one's, or None if the device has no streams."""
        return None

    def current_stream(self) -> Any:
        return None

    def using_stream(self, stream: Any) -> AbstractContextManager[Any]:
        """Return a context in which work goes to a stream from `new_stream`."""
        return contextlib.nullcontext()

    def free_memory(self, sharers: int = 1) -> int:
        """Return the bytes that this process may hold in all, if `sharers` processes divide what is free."""
        return self.describe().memory_bytes // sharers

    def limit_memory(self, memory_bytes: int) -> None:
        """Make the device's own allocator refuse to go past this size. A lower limit stays in force."""

    def used_memory(self) -> tuple[int, int]:
        """Return the bytes in use now and at the peak, without waiting for the device."""
        return 0, 0

    def reset_peak_memory(self) -> bool:
        """Start the peak afresh, and return whether that could be done."""
        return False

    def release_memory(self) -> None:
        """Give back to the system what this process has freed, and its allocator still holds."""

    def recover_memory(self) -> None:
        """Free what a pass that ran out of memory has left. Call it once the error is out of scope.

        The error's traceback holds the pass's activations, and can be caught in a reference cycle: Python
        3.12 makes one of every error that a `contextmanager` swallows.
        """
        gc.collect()
        self.release_memory()


def device_for(device: torch.device | str) -> Device:
    """Return the `Device` for a `torch.device`, or for a name such as "cuda:1"."""
    return _implementation(kind_of(device).implementation)(torch.device(device))


_implementation = functools.cache(pkgutil.resolve_name)


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    before = (
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    )
    set_tf32(matmul=allowed, cudnn=allowed)
    try:
        yield
    finally:
        set_tf32(*before)


def set_tf32(matmul: bool, cudnn: bool) -> None:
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


def peak_resident_bytes() -> int:
    import resource  # which Windows lacks, where the precision library imports this module

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

"""A GPU that torch calls "cuda", which is NVIDIA's or AMD's, as a `Device`."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from mpt.devices.attention import avoid_math_attention
from mpt.devices.errors import InitializationFailed, InvalidDevice
from mpt.devices.kinds import is_wsl
from mpt.devices.local import Device, DeviceInfo, set_tf32
from mpt.devices.support import gpu_native_precisions

# Of a card's free memory under WSL2, this much is left to CUDA's libraries, NCCL and Windows.
WSL_RESERVE_BYTES = 768 * 2**20


class Cuda(Device):
    """Its memory in use is that of this process's tensors."""

    profiler_activities = ("CPU", "CUDA")
    has_varlen_attention = fuses_rms_norm = runs_triton = True
    collectives = "nccl"

    def describe(self) -> DeviceInfo:
        gpu, native = self._properties(), self.native_halves()
        tf32 = torch.version.hip is None and gpu.major >= 8
        return DeviceInfo(gpu.name, str(gpu.uuid), gpu.total_memory, "bf16" in native, "fp16" in native, tf32)

    def native_halves(self) -> frozenset[str]:
        return gpu_native_precisions(
            self._capability(), self._properties().gcnArchName if torch.version.hip else None
        )

    def compute_units(self) -> int:
        return self._properties().multi_processor_count

    def why_not_compile(self) -> str | None:
        if self._capability() < (7, 0):
            return "torch.compile needs a GPU of compute capability 7.0 or more"
        return None

    def activate(self, tf32: bool) -> None:
        self._require_present()
        try:
            torch.cuda.set_device(self.torch_device.index or 0)
            torch.cuda.init()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            raise InitializationFailed(
                f"{self.torch_device}: {error}\n`mpt devices` says which GPUs work."
            ) from error
        # Left alone, torch rounds fp32 convolutions to TF32, but not matmuls.
        set_tf32(matmul=tf32, cudnn=tf32)
        avoid_math_attention(has_flash=torch.version.hip is None and self._capability() >= (8, 0))
        if (overrides := getattr(torch.backends, "python_native", None)) and overrides.triton.available:
            # torch would send outer products, such as that of rotary embeddings, to Triton. That needs a C
            # compiler, Python's headers and a recent card, and has no fallback.
            overrides.triton.enabled = False
        if is_wsl():
            # A full card must raise. WSL2's driver would go on in host memory, many times slower.
            free = torch.cuda.mem_get_info(self.torch_device)[0]
            held = torch.cuda.memory_reserved(self.torch_device)
            self.limit_memory(max(free - WSL_RESERVE_BYTES, free // 2) + held)

    def as_current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.torch_device)

    def seed(self, seed: int, rnn_dropout: bool = False) -> None:
        """Seed the GPU's generator, and only with `rnn_dropout` the dropout state of cuDNN's RNNs.

        After `torch.cuda.manual_seed`, the next such RNN waits for the device and builds that state again.
        The request is a flag on the generator, and `graphsafe_get_state` gives another one on the same state.
        """
        if rnn_dropout:
            torch.cuda.manual_seed(seed)
        else:
            generator = torch.cuda.default_generators[self.torch_device.index or 0]
            generator.graphsafe_get_state().manual_seed(seed)

    def fork_rng(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng([self.torch_device])

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.current_stream())
        return event

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self.torch_device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.torch_device)

    def using_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def free_memory(self, sharers: int = 1) -> int:
        """Return what the card has free once cuBLAS has started, within the allocator's limit."""
        one = torch.ones(8, 8, device=self.torch_device)
        torch.addmm(one[0], one, one) @ one  # the first products load cuBLAS and cuBLASLt onto the card
        free, total = torch.cuda.mem_get_info(self.torch_device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.torch_device))
        return min(free // sharers + torch.cuda.memory_reserved(self.torch_device), allowed)

    def limit_memory(self, memory_bytes: int) -> None:
        fraction = memory_bytes / self._properties().total_memory
        if fraction < torch.cuda.get_per_process_memory_fraction(self.torch_device):
            torch.cuda.set_per_process_memory_fraction(fraction, self.torch_device)

    def used_memory(self) -> tuple[int, int]:
        # memory_allocated() and max_memory_allocated() would each flatten and sort all the statistics.
        statistics = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        allocated = statistics.get("allocated_bytes", {}).get("all", {})
        return allocated.get("current", 0), allocated.get("peak", 0)

    def reset_peak_memory(self) -> bool:
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return True

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def _capability(self) -> tuple[int, int]:
        gpu = self._properties()
        return gpu.major, gpu.minor

    def _properties(self) -> Any:
        self._require_present()
        return torch.cuda.get_device_properties(self.torch_device)

    def _require_present(self) -> None:
        count = torch.cuda.device_count()
        if (self.torch_device.index or 0) >= count:
            raise InvalidDevice(
                f"{self.torch_device} was asked for, but torch sees {count} GPUs. `mpt devices` says why."
            )

"""The host's CPU as a `Device`."""

from pathlib import Path

import psutil
import torch

from mpt.devices.cores import memory_budget
from mpt.devices.heap import release_free_memory
from mpt.devices.local import Device, DeviceInfo, peak_resident_bytes
from mpt.devices.support import cpu_native_precisions


class Cpu(Device):
    """Its memory in use is the resident size of this process."""

    logits_block = 2**20  # within the cache
    largest_matmul = 2048

    def describe(self) -> DeviceInfo:
        flags, native = torch.cpu.get_capabilities(), self.native_halves()
        name = flags.get("cpu_name") or flags["architecture"]
        return DeviceInfo(name, None, memory_budget(), "bf16" in native, "fp16" in native)

    def native_halves(self) -> frozenset[str]:
        if not torch.backends.mkldnn.is_available():  # as on macOS, where half products are many times slower
            return frozenset()
        return cpu_native_precisions(torch.cpu.get_capabilities())

    def emulates(self, dtype: torch.dtype) -> bool:
        return not self.is_native(dtype)

    def compute_units(self) -> int:
        return torch.get_num_threads()

    def free_memory(self, sharers: int = 1) -> int:
        resident = self.used_memory()[0]
        return min(psutil.virtual_memory().available, memory_budget()) // sharers + resident

    def used_memory(self) -> tuple[int, int]:
        now = psutil.Process().memory_info().rss
        return now, max(now, peak_resident_bytes())

    def reset_peak_memory(self) -> bool:
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return False
        return True

    def release_memory(self) -> None:
        release_free_memory()

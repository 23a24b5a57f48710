"""Measured matmul speed."""

import math
import time

import torch

from mpt.devices.local import DTYPES, device_for, tf32_allowed

_REPEATS = 3


def matmul_gflops(
    device: torch.device, precision: str, long_enough: float = 0.02, largest: float = math.inf
) -> float:
    """Return the best rate over square matmuls of doubling size, until one takes `long_enough` seconds.

    The size grows only while a product is quick: a CPU's software fp16 can be 100 times slower than its fp32.
    A time that does not grow with the size is a stall, as on a busy machine, and says nothing of the device.
    """
    best, size, seconds = 0.0, 64, math.inf
    dtype = torch.float32 if precision == "tf32" else DTYPES[precision]
    with tf32_allowed(precision == "tf32"), device_for(device).fork_rng():
        while size <= min(largest, device_for(device).largest_matmul):
            matrix = torch.randn(size, size, device=device, dtype=dtype)
            product = matrix @ matrix  # the first call chooses and loads the kernel
            before, seconds = seconds, min(_seconds(matrix, product) for _ in range(_REPEATS))
            best = max(best, 2 * size**3 / seconds / 1e9)
            if seconds >= max(long_enough, 3 * before):
                break
            size *= 2
    return best


def _seconds(matrix: torch.Tensor, product: torch.Tensor) -> float:
    device = device_for(matrix.device)
    start, started = device.record_event(), time.perf_counter()
    torch.mm(matrix, matrix, out=product)
    if start is None:
        return time.perf_counter() - started
    end = device.record_event()
    end.synchronize()
    return start.elapsed_time(end) / 1000

"""Timing a worker's device and the link between the workers, in a fraction of a second."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from mpt.devices.local import Device
from mpt.devices.speed import matmul_gflops
from mpt.distributed.group import Group, as_peer_lost
from mpt.memory.planner.inputs import Speeds

_LONG_ENOUGH_SECONDS = 0.002  # a timing this short is seldom interrupted, even on a busy machine
_ROUNDS = 6  # of timed products. Other load comes in bursts, which can outlast a round
_LINK_SECONDS = 0.02
_FIRST_BYTES, _MOST_BYTES = 2**18, 2**26
_REPEATS = 3
_SAME_SPEED = 0.9  # of the fastest device's


def measure_speeds(device: Device, half: bool, slowdown: float, room: int) -> Speeds:
    """Time products and copies on a device, with tensors of at most `room` bytes in all."""
    place, host = device.torch_device, torch.device("cpu")
    precision = min(device.native_halves(), default="fp32") if half else "fp32"
    largest = int((room / 12) ** 0.5)
    flops = 1e9 * max(matmul_gflops(place, precision, _LONG_ENOUGH_SECONDS, largest) for _ in range(_ROUNDS))
    in_host = _copy_speed(device, host, host, room)
    if device.is_host:
        return Speeds(flops=flops / slowdown, memory=2 * in_host / slowdown, upload=in_host, host=2 * in_host)
    in_device, upload = _copy_speed(device, place, place, room), _copy_speed(device, host, place, room)
    return Speeds(flops=flops / slowdown, memory=2 * in_device / slowdown, upload=upload, host=2 * in_host)


def without_noise(speeds: list[Speeds]) -> list[Speeds]:
    """Take devices that are nearly as fast as the fastest for its equals, so that plans repeat."""
    fastest = max(speeds, key=lambda each: each.flops)
    alike = {"flops": fastest.flops, "memory": fastest.memory}
    return [replace(each, **alike) if each.flops >= _SAME_SPEED * fastest.flops else each for each in speeds]


def measure_link(device: Device, group: Group, handle: Any, room: int) -> float:
    """Return the bytes a second that two workers exchange, by timing sums. All workers call it alike."""
    room, size = min(_MOST_BYTES, *group.gather_integers(room)), _FIRST_BYTES
    while True:
        values = torch.zeros(size // 4, device=device.torch_device)
        with as_peer_lost():
            own = _best_seconds(device, lambda: dist.all_reduce(values, group=handle))  # noqa: B023
        seconds = max(group.gather_integers(round(1e9 * own))) / 1e9
        if seconds >= _LINK_SECONDS or 4 * size > room:
            return 4 * (group.size - 1) / group.size * size / seconds
        size *= 4


def _copy_speed(device: Device, source: torch.device, destination: torch.device, room: int) -> float:
    size = _FIRST_BYTES
    while True:
        given, taken = (torch.zeros(size, dtype=torch.uint8, device=each) for each in (source, destination))
        given = given if source == destination else given.pin_memory()
        seconds = _best_seconds(device, lambda: taken.copy_(given))  # noqa: B023
        if seconds >= _LONG_ENOUGH_SECONDS / 2 or 4 * size > min(room // 2, _MOST_BYTES):
            return size / seconds
        del given, taken
        size *= 4


def _best_seconds(device: Device, work: Callable[[], object]) -> float:
    def timed() -> float:
        device.synchronize()
        started = time.perf_counter()
        work()
        device.synchronize()
        return time.perf_counter() - started

    return max(1e-9, min(timed() for _ in range(_REPEATS)))

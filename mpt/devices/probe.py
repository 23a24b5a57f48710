"""Ask torch for its GPUs and try each. `discovery` runs this in a process of its own."""

import dataclasses
import json
import warnings

import torch

from mpt.devices.inventory import Build, Gpu, Inventory
from mpt.devices.support import lacks_kernels


def probe() -> Inventory:
    build = Build(str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    # torch reports a driver that is too old or broken only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        return Inventory(build, failure=_first_line(caught[0].message) if caught else None)
    try:
        build = dataclasses.replace(build, architectures=tuple(torch.cuda.get_arch_list()))
        return Inventory(build, tuple(_examine(index, build) for index in range(torch.cuda.device_count())))
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return Inventory(build, failure=_first_line(error))


def _examine(index: int, build: Build) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    gpu = Gpu(index, found.name, (found.major, found.minor), found.total_memory, str(found.uuid))
    if lacks_kernels(gpu, build):
        return gpu
    try:
        total = torch.ones(8, device=gpu.device).sum().item()
    except RuntimeError as error:
        return dataclasses.replace(gpu, failure=_first_line(error))
    return gpu if total == 8 else dataclasses.replace(gpu, failure=f"eight ones added up to {total}")


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


if __name__ == "__main__":
    print("\n" + json.dumps(dataclasses.asdict(probe())), flush=True)

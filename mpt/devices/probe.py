"""Ask torch for its GPUs and try each. `discovery` runs this in a process of its own."""

import dataclasses
import json
import sys
import warnings
from collections.abc import Mapping

import torch

from mpt.devices.inventory import Build, Gpu, Inventory
from mpt.devices.support import lacks_kernels


def probe(crashed: Mapping[str, str] | None = None) -> Inventory:
    """Return the inventory. `crashed` says, by their index, how some cards ended an earlier probe."""
    build = Build(str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    # torch reports a driver that is too old or broken only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        return Inventory(build, failure=_first_line(caught[0].message) if caught else None)
    try:
        build = dataclasses.replace(build, architectures=tuple(torch.cuda.get_arch_list()))
        indices = range(torch.cuda.device_count())
        return Inventory(
            build, tuple(_examine(each, build, (crashed or {}).get(str(each))) for each in indices)
        )
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return Inventory(build, failure=_first_line(error))


def _examine(index: int, build: Build, crash: str | None) -> Gpu:
    gpu = Gpu(index, "unknown", (0, 0), 0, "", crash)
    if crash:
        return gpu
    print(f"\ntrying {gpu.device}", flush=True)
    try:
        found = torch.cuda.get_device_properties(index)
        gpu = Gpu(index, found.name, (found.major, found.minor), found.total_memory, str(found.uuid))
        if build.hip:
            gpu = dataclasses.replace(gpu, amd_chip=found.gcnArchName)
        if lacks_kernels(gpu, build):
            return gpu
        total = torch.ones(8, device=gpu.device).sum().item()
    except RuntimeError as error:
        return dataclasses.replace(gpu, failure=_first_line(error))
    return gpu if total == 8 else dataclasses.replace(gpu, failure=f"eight ones added up to {total}")


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


if __name__ == "__main__":
    print("\n" + json.dumps(dataclasses.asdict(probe(json.loads(sys.argv[1])))), flush=True)

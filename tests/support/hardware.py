"""Described hardware, for testing decisions on a machine that has none of it."""

import dataclasses

from mpt.devices.inventory import Build, Gpu, Inventory

GIB = 2**30
GTX_1060 = Gpu(0, "NVIDIA GeForce GTX 1060 6GB", (6, 1), 6 * GIB, "")
GTX_1660 = Gpu(0, "NVIDIA GeForce GTX 1660", (7, 5), 6 * GIB, "")
T4 = Gpu(0, "Tesla T4", (7, 5), 16 * GIB, "")
RTX_4090 = Gpu(0, "NVIDIA GeForce RTX 4090", (8, 9), 24 * GIB, "")
RTX_5060_TI = Gpu(0, "NVIDIA GeForce RTX 5060 Ti", (12, 0), 16 * GIB, "")

CPU_ONLY = Build("2.13.0+cpu")
CUDA_126 = Build(
    "2.13.0+cu126", "12.6", None, ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")
)
CUDA_130 = Build("2.13.0+cu130", "13.0", None, ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"))


def host(build, *gpus, **facts):
    numbered = tuple(dataclasses.replace(gpu, index=i, uuid=f"uuid-{i}") for i, gpu in enumerate(gpus))
    return Inventory(build, numbered, **facts)


def write_tree(root, files):
    """Lay out a stand-in for /proc and /sys."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root

"""Giving the C heap's free memory back to the system."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3  # its number for mallopt


def release_free_memory() -> None:
    """Shrink this process by what it has freed. CPU workers tell glibc to keep that for the next step.

    After set-up, the holes that the model's first copy left are of no use to the flat buffers.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_large_blocks_at_once() -> None:
    """Have glibc give each tensor back to the system as it is freed, which a memory cap needs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)

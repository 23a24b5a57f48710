"""Holding a CPU worker to its `memory`, so that taking more fails as it does on a full GPU."""

import contextlib
import resource
import sys
from collections.abc import Iterator

import psutil

# For what becomes resident without being allocated: the pages of kernels that run for the first time.
_UNALLOCATED_BYTES = 2**24


@contextlib.contextmanager
def resident_limit(memory_bytes: int | None) -> Iterator[None]:
    """Refuse any allocation that would take this process's resident size past `memory_bytes`.

    Linux limits the address space that is writable, not the part of it that is resident. So the limit
    is set to what is mapped now plus the room that is left, and only around code that fills what it
    allocates: a checkpoint that is merely mapped would count in full.
    """
    if memory_bytes is None or sys.platform != "linux":
        yield
        return
    now, (soft, hard) = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_DATA)
    limit = now.data + max(memory_bytes - now.rss - _UNALLOCATED_BYTES, _UNALLOCATED_BYTES)
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

"""Keeping the mapped files of a model's weights out of a worker's resident size, once they are read."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.precision.emulation import EagerMode

_PAGEMAP = "/proc/self/pagemap"  # Linux's table of this process's pages, with 64 bits for each
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def is_mapped(tensor: Tensor) -> bool:
    """A storage that maps a file cannot be resized."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.untyped_storage().resizable()
    )


@contextlib.contextmanager
def releasing_files(model: nn.Module) -> Iterator[None]:
    """Unmap the pages of a weight's file after each operation on it. They stay in the system's cache.

    All weights share one mapping, so its pages would otherwise stay until the last weight is converted.
    """
    releases = os.access(_PAGEMAP, os.R_OK) and any(map(is_mapped, model.parameters()))
    with _Releasing() if releases else contextlib.nullcontext():
        yield


class _Releasing(EagerMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(args):
            if is_mapped(each):
                _release(each.untyped_storage())
        return result


def _release(storage: torch.UntypedStorage) -> None:
    first = -(-storage.data_ptr() // mmap.PAGESIZE)
    count = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first
    if count <= 0:
        return
    pages = np.fromfile(_PAGEMAP, np.uint64, count, offset=8 * first)
    # A page that has been written to is no longer the file's, and its content would be lost.
    if len(pages) == count and (pages[pages & (_PRESENT | _SWAPPED) > 0] & _OF_A_FILE).all():
        start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)

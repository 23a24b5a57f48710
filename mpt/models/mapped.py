"""Keeping the mapped files of a model's weights out of a worker's resident size, once they are read."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.cache import cache_dir
from mpt.errors import InputError
from mpt.precision.emulation import EagerMode

_PIECE_ELEMENTS = 2**22
_PAGEMAP = "/proc/self/pagemap"  # Linux's table of this process's pages, with 64 bits for each
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor may map a file. torch did not allocate such a storage, so it cannot resize it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.untyped_storage().resizable()
    )


def spilled(tensor: Tensor) -> Tensor:
    """Return the values mapped from a file that has no name, in mpt's cache. It goes with its last view."""
    folder = cache_dir("weights")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    except OSError as error:
        raise InputError(
            f"cannot keep the model's unpacked weights in {folder}: {error.strerror}. "
            "Free some space, or point MPT_CACHE_DIR at another folder."
        ) from None


def releasing_files(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Unmap the pages of a mapped tensor after each operation on it. They stay in the system's cache.

    A file's tensors share one mapping, so its pages would otherwise stay until the last of them is freed.
    """
    return _Releasing() if any(map(is_mapped, tensors)) else contextlib.nullcontext()


def release_pages(tensors: Iterable[Tensor]) -> None:
    """Unmap the pages of those of these tensors that map a file."""
    for tensor in filter(is_mapped, tensors):
        if os.access(_PAGEMAP, os.R_OK):
            _release(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())


def in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's values a few megabytes at a time. A file's pages are released after each piece."""
    for piece in tensor.detach().reshape(-1).split(_PIECE_ELEMENTS):
        yield piece
        release_pages([tensor])


def same_values(own: Tensor, other: Tensor) -> bool:
    """Return whether `other` equals `own` in that one's type, without holding all of a mapped one."""
    pieces = zip(in_pieces(own), in_pieces(other), strict=True)
    return own.shape == other.shape and all(torch.equal(a, b.to(a)) for a, b in pieces)


def unmap_read_pages(tensors: Iterable[Tensor]) -> None:
    """Unmap all that has been read of the files that these tensors map."""
    places = [tensor.data_ptr() for tensor in tensors if is_mapped(tensor)]
    if places and os.access(_PAGEMAP, os.R_OK):
        for mapping in psutil.Process().memory_maps(grouped=False):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            if any(start <= place < end for place in places):
                _release(start, end - start)


class _Releasing(EagerMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # A collective returns while another thread still writes, and a release would undo those writes.
        if func.namespace in ("aten", "bitsandbytes"):
            release_pages(tree_leaves(args))
        return result


def _release(address: int, size: int) -> None:
    first = -(-address // mmap.PAGESIZE)
    count = (address + size) // mmap.PAGESIZE - first
    if count <= 0:
        return
    pages = np.fromfile(_PAGEMAP, np.uint64, count, offset=8 * first)
    # A page that has been written to is no longer the file's, and its content would be lost.
    if len(pages) == count and (pages[pages & (_PRESENT | _SWAPPED) > 0] & _OF_A_FILE).all():
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)

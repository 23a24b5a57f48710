"""Values that the starting model gives for every sample, computed once and kept in the cache."""

import contextlib
import io
import math
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import nn

from mpt import cache
from mpt.data.progress import ProgressBar
from mpt.errors import MptError
from mpt.runs.folder import replacing

CHUNK = 32  # samples in one file


def weights_digest(model: nn.Module) -> str:
    """A mark of the weights that any training changes."""
    sums = []
    for tensor in model.state_dict().values():
        values = tensor.detach().reshape(-1)
        # NumPy sums in one order whatever the number of threads, so unequal workers agree.
        parts = values[:: max(1, len(values) // 4096)].cpu().to(torch.float64).numpy()
        sums.append(float(np.abs(parts).sum()))
    return cache.digest(sums)


def cached_rows(
    key: object, size: int, compute: Callable[[np.ndarray], np.ndarray], title: str
) -> np.ndarray:
    """`compute(indices)` for all `size` samples. The workers of a host each take the next free chunk."""
    folder = cache.cache_dir("references") / cache.digest(key)
    files = [folder / f"{number}.npz" for number in range(math.ceil(size / CHUNK))]
    bar, passed = ProgressBar(title, len(files)), 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for timeout in (0, -1):  # the second round waits for what the others have taken
            for number, file in enumerate(files):
                if not _is_whole(file):
                    with contextlib.suppress(Timeout), FileLock(file.with_suffix(".lock"), timeout):
                        _fill(file, np.arange(number * CHUNK, min(size, (number + 1) * CHUNK)), compute)
                        bar.advance(max(0, number + 1 - passed))
                        passed = max(passed, number + 1)
        bar.finish()
        return np.concatenate([_load(file) for file in files])
    except OSError as error:
        raise MptError(
            f"cannot write to {folder}: {error.strerror or error}. "
            "Free some space, or point MPT_CACHE_DIR at another folder."
        ) from None


def _load(file: Path) -> np.ndarray:
    """Return a chunk's rows. The archive has a CRC-32 of them, which is checked as they are read."""
    with zipfile.ZipFile(file) as archive:
        return np.load(io.BytesIO(archive.read("rows.npy")))


def _is_whole(file: Path) -> bool:
    try:
        _load(file)
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile):
        return False
    return True


def _fill(file: Path, indices: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]) -> None:
    if not _is_whole(file):
        rows = compute(indices)
        with replacing(file) as draft, draft.open("wb") as stream:
            np.savez(stream, rows=rows)

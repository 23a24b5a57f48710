"""Values that the starting model gives for every sample, computed once and kept in the cache and the run."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from mpt import cache
from mpt.checkpoint.tensors import read_tensors, write_tensors
from mpt.data.progress import ProgressBar
from mpt.errors import MptError
from mpt.runs.folder import replacing

CHUNK = 32  # samples in one file
_CHECKSUM = "checksum"


def weight_sums(model: nn.Module) -> dict[str, float]:
    """Return a number for each weight, which any training changes."""
    sums = {}
    for name, tensor in model.state_dict().items():
        values = tensor.detach().reshape(-1)
        # NumPy sums in one order whatever the number of threads, so unequal workers agree.
        parts = values[:: max(1, len(values) // 4096)].cpu().to(torch.float64).numpy()
        sums[name] = float(np.abs(parts).sum())
    return sums


def write_checked(file: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors with a checksum."""
    write_tensors(file, tensors | {_CHECKSUM: _checksum(tensors)})


def read_checked(file: Path) -> dict[str, Tensor]:
    """Return what `write_checked` wrote, or nothing if the file is damaged."""
    with contextlib.suppress(MptError, KeyError):
        tensors = {name: tensor.clone() for name, tensor in read_tensors(file).items()}
        if tensors.pop(_CHECKSUM).equal(_checksum(tensors)):
            return tensors
    return {}


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    return torch.tensor([zlib.crc32(tensors[name].numpy().tobytes()) for name in sorted(tensors)])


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

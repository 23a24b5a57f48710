"""Samples that lie in memory as whole tensors. A batch is one indexing operation on each."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mpt.data.source import Source, rough_digest, spread


class ArraySource(Source):
    in_memory = True

    def __init__(self, tensors: Sequence[Tensor], *, pixels: bool = False) -> None:
        """With `pixels`, the first tensor holds bytes, which a fetch scales to floats from 0 to 1."""
        self.tensors = list(tensors)
        self.pixels = pixels
        self.size = len(self.tensors[0])

    def fetch(self, indices: np.ndarray, epoch: int) -> list[Tensor]:
        rows = torch.tensor(np.ascontiguousarray(indices), dtype=torch.int64, device=self.tensors[0].device)
        batch = [tensor.index_select(0, rows) for tensor in self.tensors]
        if self.pixels:
            batch[0] = batch[0].float().div_(255)
        return batch

    def digest(self) -> str:
        return rough_digest([self.fetch(rows[None], 0) for rows in spread(len(self.tensors[0]), 32)])

    def marks(self) -> np.ndarray | None:
        inputs = self.tensors[:-1] or self.tensors
        if not all(each.is_cpu and each.layout == torch.strided and each.numel() for each in inputs):
            return None
        marks = bytearray()
        for parts in zip(*(each.detach().split(1024) for each in inputs), strict=True):
            flat = [part.reshape(-1).clone().view(torch.uint8).view(len(part), -1) for part in parts]
            for row in torch.cat(flat, 1).numpy():
                marks += hashlib.blake2b(row.data, digest_size=8).digest()
        return np.frombuffer(marks, np.uint64)


def source_from_arrays(inputs: np.ndarray, targets: np.ndarray | None) -> ArraySource:
    """Arrays from a file, in the types and the axis order that torch's layers expect."""
    pixels = inputs.dtype == np.uint8 and inputs.ndim in (3, 4)
    if pixels and inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        inputs = inputs.transpose(0, 3, 1, 2)
    tensors = [torch.from_numpy(np.ascontiguousarray(inputs)) if pixels else _as_tensor(inputs)]
    if targets is not None:
        tensors.append(_as_tensor(targets))
    return ArraySource(tensors, pixels=pixels)


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64))

"""Weights as one file, for use without mpt."""

from collections.abc import Mapping
from pathlib import Path

import torch

from mpt.checkpoint.durable import atomic_file
from mpt.checkpoint.tensors import LazyTensor
from mpt.errors import InputError


def cast_weight(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a floating-point tensor, unless that would turn a finite value into an infinite one."""
    cast = tensor.to(dtype)
    if cast is tensor or not cast.numel() or all(end.isfinite() for end in cast.aminmax()):
        return cast
    if (lost := cast.isinf() & tensor.isfinite()).any():
        raise InputError(
            f'"{name}" holds {tensor[lost].abs().max().item():.6g}, and {dtype} ends at '
            f"{torch.finfo(dtype).max:.6g}; choose a --dtype with more range"
        )
    return cast


def write_state_dict(path: Path, weights: Mapping[str, LazyTensor], others: Mapping[str, object]) -> None:
    """Write a file for `torch.load`, with the `others` of the state dict, which are no tensors."""
    with atomic_file(path) as file:
        torch.save({**{name: lazy.load() for name, lazy in weights.items()}, **others}, file)

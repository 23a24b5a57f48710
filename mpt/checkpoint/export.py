"""Weights as one file, for use without mpt."""

from collections.abc import Mapping
from pathlib import Path

import torch

from mpt.checkpoint.durable import atomic_file
from mpt.checkpoint.tensors import write_tensors
from mpt.errors import InputError


def cast_weights(weights: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Cast the floating-point tensors, unless that would turn a finite value into an infinite one."""
    cast = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in weights.items()
    }
    for name, tensor in weights.items():
        if cast[name] is not tensor and (lost := cast[name].isinf() & tensor.isfinite()).any():
            raise InputError(
                f'"{name}" holds {tensor[lost].abs().max().item():.6g}, and {dtype} ends at '
                f"{torch.finfo(dtype).max:.6g}; choose a --dtype with more range"
            )
    return cast


def write_weights(path: Path, weights: Mapping[str, torch.Tensor], file_format: str) -> None:
    """Write `safetensors`, or a `state-dict` that `torch.load` reads with `weights_only=True`."""
    if file_format == "safetensors":
        write_tensors(path, weights)
        return
    with atomic_file(path) as file:
        # A tensor that was read from a file is a view of it, and torch saves a view's whole storage.
        torch.save({name: tensor.clone() for name, tensor in weights.items()}, file)

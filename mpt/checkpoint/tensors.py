"""Tensors in safetensors files.

The library's writer refuses strided and tied tensors, so a model would have to be copied whole for it.
This one streams a tensor at a time, in calls that release the GIL. Reading is the library's.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mpt.checkpoint.durable import atomic_file
from mpt.errors import InputError, MptError

_CHUNK_BYTES = 4 * 2**20
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write a file atomically and durably. A tied tensor is stored under each of its names."""
    with atomic_file(path) as file:
        file.writelines(encode(tensors))


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None


def encode(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file, in pieces."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _DTYPE_NAMES:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise MptError(f'"{name}" is a {kind}, which a safetensors file cannot hold')
    # Widest first, so that every tensor is aligned when the file is mapped.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    yield _header({name: tensors[name] for name in names})
    for name in names:
        if tensors[name].numel():
            content = _content(tensors[name])
            for start in range(0, len(content), _CHUNK_BYTES):
                yield content[start : start + _CHUNK_BYTES]


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _content(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
    # `contiguous` leaves any stride on a dimension of size 1, and a view as bytes refuses that.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data

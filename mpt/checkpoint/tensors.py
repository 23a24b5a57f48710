"""Tensors in safetensors files.

The library's writer refuses strided and tied tensors, so a model would have to be copied whole for it.
This one streams a tensor at a time, in calls that release the GIL. Reading is the library's.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from mpt.checkpoint.durable import atomic_file
from mpt.checkpoint.manifest import file_checksum
from mpt.errors import InputError, MptError

_CHUNK_BYTES = 4 * 2**20
_MOST_HEADER_BYTES = 100_000_000  # the library's limit
_SEAL = "mpt_sha256"  # in a file's metadata: its own checksum, taken with `_BLANK` in this place
_BLANK = "0" * 64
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


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is fetched or converted only as it is written, so that a file is never held whole."""

    shape: torch.Size
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]


Tensors = Mapping[str, torch.Tensor | LazyTensor]


def widened(tensor: torch.Tensor) -> torch.Tensor | LazyTensor:
    """The tensor, in fp32 if it is in a half type."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return LazyTensor(tensor.shape, torch.float32, tensor.float) if half else tensor


def load_each(tensors: Tensors) -> Iterator[torch.Tensor]:
    """The tensors in a file's order. Where loading is a collective, ranks that write no file run this too."""
    for tensor in _in_file_order(tensors).values():
        yield tensor.load() if isinstance(tensor, LazyTensor) else tensor


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Write a file atomically and durably. A tied tensor is stored under each of its names."""
    with atomic_file(path) as file:
        file.writelines(encode(tensors))


def write_sealed(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> None:
    """Write a file that holds its own checksum, so that no crash, copy or new name can part the two."""
    metadata, digest = {_SEAL: _BLANK, **metadata}, hashlib.sha256()
    with atomic_file(path) as file:
        for piece in encode(tensors, metadata):
            digest.update(piece)
            file.write(piece)
        file.seek(0)
        file.write(_header(_in_file_order(tensors), metadata | {_SEAL: digest.hexdigest()}))


def matches_seal(path: Path) -> bool:
    """Return whether a file is as `write_sealed` left it. Of any other, only the header can be checked."""
    header, metadata = read_header(path)
    if (seal := metadata.get(_SEAL)) is None:
        return bool(header)
    return file_checksum(path, header.replace(seal.encode(), _BLANK.encode(), 1)) == seal


def read_header(path: Path) -> tuple[bytes, dict[str, str]]:
    """Return the bytes before a file's tensors and the metadata in them, or nothing if they are not whole."""
    with path.open("rb") as file, contextlib.suppress(ValueError, AttributeError, RecursionError):
        if (size := int.from_bytes(start := file.read(8), "little")) <= _MOST_HEADER_BYTES:
            metadata = json.loads(text := file.read(size)).get("__metadata__") or {}
            return start + text, {name: str(value) for name, value in metadata.items()}
    return b"", {}


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None


def read_tensor(path: Path, name: str) -> torch.Tensor:
    """Map the file for this tensor alone, so that the pages read are given back when the tensor is freed."""
    with safe_open(path, "pt") as stored:
        return stored.get_tensor(name)


def read_widened(path: Path, name: str, stored: torch.Tensor) -> LazyTensor:
    """`widened(stored)`, read afresh from its file when it is needed."""
    dtype = widened(stored).dtype
    return LazyTensor(stored.shape, dtype, lambda: read_tensor(path, name).to(dtype))


def encode(tensors: Tensors, metadata: Mapping[str, str] | None = None) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file, in pieces."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor | LazyTensor) or tensor.dtype not in _DTYPE_NAMES:
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise MptError(f'"{name}" is a {kind}, which a safetensors file cannot hold')
    yield _header(_in_file_order(tensors), metadata or {})
    for tensor in load_each(tensors):
        if tensor.numel():
            content = _content(tensor)
            for start in range(0, len(content), _CHUNK_BYTES):
                yield content[start : start + _CHUNK_BYTES]


def _in_file_order(tensors: Tensors) -> Tensors:
    """Widest first, so that every tensor is aligned when the file is mapped."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def _header(tensors: Tensors, metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.shape.numel() * tensor.dtype.itemsize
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

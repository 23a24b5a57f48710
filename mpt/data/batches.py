"""Batches: tensors nested in tuples, lists and mappings."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mpt.devices.kinds import is_host
from mpt.errors import InputError

IGNORE = -100  # the target that cross_entropy passes over
TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_TOKEN_TYPES = (torch.int64, torch.int32, torch.bool)

_uploaded = WeakTensorKeyDictionary()  # a tensor on a device: its values on the host, and its version then


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """The same structure, with `function` applied to each tensor. Anything else is passed through."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped = {key: map_tensors(function, value) for key, value in batch.items()}
        try:
            return type(batch)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        # Its batch_sizes must stay on the CPU.
        moved = {name: map_tensors(function, getattr(batch, name)) for name in batch._fields}
        return batch._replace(**moved | {"batch_sizes": batch.batch_sizes})
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{n: map_tensors(function, getattr(batch, n)) for n in names})
    return batch


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, tuple | list):
        for item in batch:
            yield from leaves(item)
    else:
        yield batch


def input_and_target(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    if isinstance(batch, Mapping) and len(batch) == 2:
        inputs = [key for key in batch if key not in TARGET_KEYS]
        if len(inputs) == 1:
            return batch[inputs[0]], next(batch[key] for key in batch if key in TARGET_KEYS)
    raise InputError(
        f"`loss` needs samples of (input, target), but a batch is {outline(batch)}. "
        "For any other form, set `step` to a function of (model, batch) that returns the loss."
    )


def count_samples(batch: Any, asked: int) -> int:
    """How many of the `asked` samples are in the batch, where a collate function may have left some out."""
    if batch is None:
        return 0
    mapping = isinstance(batch, Mapping)
    fields = (
        list(batch.values() if mapping else batch) if mapping or isinstance(batch, tuple | list) else [batch]
    )
    shapes = {field.shape for field in fields if isinstance(field, Tensor) and field.ndim}
    lengths = {shape[0] for shape in shapes} | {len(f) for f in fields if isinstance(f, tuple | list)}
    if len(lengths) != 1 or not shapes or (rows := lengths.pop()) >= asked:
        return asked
    if any(len(shape) == 1 for shape in shapes):
        return rows
    time_first = all(shape[1] == asked for shape in shapes)
    uncollated = isinstance(batch, list) and len(batch) == asked and len(shapes) == 1
    return asked if time_first or uncollated or rows == 1 else rows  # one row may be samples packed together


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if is_host(device) else map_tensors(lambda tensor: upload(tensor, device), batch)


def upload(tensor: Tensor, device: torch.device, pin: bool = False) -> Tensor:
    """Return the tensor on the device, without waiting for the copy.

    The host keeps the values of what may be rows of tokens, so that `on_host` need not wait either.
    """
    moved = (pinned(tensor) if pin and tensor.is_cpu else tensor).to(device, non_blocking=True)
    may_be_tokens = tensor.is_cpu and tensor.dtype in _TOKEN_TYPES and tensor.ndim in (2, 3)
    if may_be_tokens and moved is not tensor and moved.layout == torch.strided and not moved.is_inference():
        _uploaded[moved] = tensor.clone(), moved._version  # both copies get the same strides
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the CPU, to be read and not written.

    This waits for the device, unless it is an unchanged result of `upload`, or a view of one.
    """
    base = tensor if tensor._base is None else tensor._base
    kept, version = _uploaded.get(base, (None, None))
    if kept is None or version != tensor._version or kept.dtype != tensor.dtype:
        return tensor.cpu()
    return kept.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def pinned(tensor: Tensor) -> Tensor:
    """pin_memory() keeps the strides, and so refuses an expanded tensor."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def outline(value: Any) -> str:
    """A few words on what a batch or a sample is, for messages."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {', '.join(map(str, value))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"

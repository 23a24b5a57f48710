"""Reading a checkpoint on rank 0, and giving its content to every worker."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mpt.checkpoint.store import read_state
from mpt.checkpoint.tensors import read_tensor
from mpt.distributed.group import Group


class CheckpointReader:
    """All workers call it alike. Only rank 0 opens files, so hosts need no shared file system."""

    def __init__(self, group: Group, path: Path | None, state: dict[str, Any]) -> None:
        self.state, self._group, self._path = state, group, path

    @classmethod
    def open(cls, group: Group, path: Path | None) -> "CheckpointReader | None":
        """Returns None where rank 0 has no checkpoint to resume."""
        state = group.broadcast(read_state(path) if path and group.rank == 0 else None)
        return cls(group, path, state) if state else None

    def tensors(self, file: str, blend: Mapping[str, float] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield a file's tensors, one at a time. `blend` names files to average them over, with weights."""
        first = self._group.rank == 0
        names = {each: self._names(each) for each in (file, *(blend or ()))} if first else {file: {}}
        for name in self._group.broadcast(list(names[file])):
            parts = {each: weight for each, weight in (blend or {}).items() if name in names.get(each, ())}
            tensor = self._blended(name, file, parts) if first else torch.empty(0)
            shape, dtype = self._group.broadcast((tensor.shape, tensor.dtype))
            tensor = tensor if first else torch.empty(shape, dtype=dtype)
            self._group.broadcast_tensor(tensor)
            yield name, tensor

    def _blended(self, name: str, file: str, parts: Mapping[str, float]) -> Tensor:
        tensor, total = self._read(file, name), sum(parts.values())
        if len(parts) < 2 or not tensor.is_floating_point() or name.endswith(".step"):
            return tensor
        return sum((self._read(each, name) * (w / total) for each, w in parts.items()), tensor.new_zeros(()))

    def _names(self, file: str) -> dict[str, None]:
        with safe_open(f"{self._path}/{file}.safetensors", "pt") as stored:
            return dict.fromkeys(stored.keys())

    def _read(self, file: str, name: str) -> Tensor:
        return read_tensor(Path(f"{self._path}/{file}.safetensors"), name)

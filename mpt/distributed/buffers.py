"""The model's buffers that change as it trains, such as BatchNorm's running statistics."""

from collections.abc import Collection

import torch
from torch import Tensor, nn


def running_statistics(model: nn.Module) -> set[str]:
    """The names of the buffers that norm layers are known to update."""
    return {
        name
        for prefix, module in model.named_modules()
        if getattr(module, "track_running_stats", False)
        for name, _ in module.named_buffers(prefix, recurse=False)
    }


class LiveBuffers:
    """Carries the named buffers to and from a flat fp32 tensor, and undoes a step's changes to them."""

    def __init__(self, model: nn.Module, names: Collection[str], device: torch.device) -> None:
        # Looked up at each use: a module may replace its buffer rather than update it.
        places = (name.rpartition(".") for name in sorted(names))
        self._places = [(model.get_submodule(owner)._buffers, leaf) for owner, _, leaf in places]
        self._saved = [buffer.detach().clone() for buffer in self._current()]
        self._sizes = [buffer.numel() for buffer in self._saved]
        self.size = sum(self._sizes)
        self._flat = torch.zeros(self.size, dtype=torch.float32, device=device)
        self._views = [
            part.view(b.shape) for part, b in zip(self._flat.split(self._sizes), self._saved, strict=True)
        ]
        self._whole = [v for v, b in zip(self._views, self._saved, strict=True) if not b.is_floating_point()]

    def save(self) -> None:
        self._copy(self._saved, self._current())

    def roll_back(self) -> None:
        self._copy(self._current(), self._saved)

    def read(self) -> Tensor:
        """The buffers, in a flat tensor that the next call overwrites."""
        self._copy(self._views, self._current())
        return self._flat

    def read_weighted(self, weight: float, out: Tensor) -> None:
        """Write the buffers times `weight` into the flat tensor `out`."""
        if self.size and weight:
            torch.mul(self.read(), weight, out=out)
        elif self.size:
            out.zero_()  # 0 × NaN is NaN

    def write(self, flat: Tensor, divisor: float = 1.0) -> None:
        """Set the buffers to `flat / divisor`. Integer buffers get the nearest whole number."""
        if not self.size:
            return
        torch.div(flat, divisor, out=self._flat)
        if self._whole:
            torch._foreach_round_(self._whole)
        self._copy(self._current(), self._views)

    def _current(self) -> list[Tensor]:
        return [buffer for buffers, leaf in self._places if (buffer := buffers[leaf]) is not None]

    @staticmethod
    def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
        # CUDA copies a list in one kernel only if its dtypes agree, and BatchNorm counts in integers.
        kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for destination, source in zip(destinations, sources, strict=True):
            into, out_of = kinds.setdefault((destination.dtype, source.dtype), ([], []))
            into.append(destination)
            out_of.append(source)
        with torch.no_grad():
            for into, out_of in kinds.values():
                torch._foreach_copy_(into, out_of)

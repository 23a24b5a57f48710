"""The model's own attention mask for each sample of a joined row, in a size that is linear in its length."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mpt.fastpath.rows import Layout


class SampleMask:
    """Stands in for the attention mask, and so reaches every layer, also when one is recomputed.

    Under a sliding window, a sample's queries go a window at a time, against two windows of keys.
    `make` is transformers' mask function, and `arguments` what the model gave it for the whole row.
    """

    def __init__(self, layout: Layout, make: Callable[..., Tensor | None], arguments: dict[str, Any]) -> None:
        self.layout, self._make, self._arguments = layout, make, arguments
        longest, local = max(layout.lengths), arguments.get("local_size")
        self.block = local or longest
        self._numeric: dict[tuple[int, torch.dtype], Tensor] = {}
        # transformers allows the skip unless the model lays a mask of its own over the causal one.
        self.is_causal = bool(arguments.get("allow_is_causal_skip"))
        self.window = local if local and local < longest else None
        config = arguments.get("config")
        slides = (
            local == getattr(config, "sliding_window", None) != getattr(config, "attention_chunk_size", None)
        )
        self.suits_kernels = self.is_causal and (self.window is None or slides)

    @functools.cached_property
    def _masks(self) -> list[Tensor | None]:
        """For the blocks of the longest sample. A shorter one takes their corners."""
        masks = []
        for rows, seen in self._spans(max(self.layout.lengths)):
            own: dict[str, Any] = {"q_length": rows.stop - rows.start, "kv_length": seen.stop - seen.start}
            if rows.start:
                own |= {"q_offset": rows.start, "kv_offset": seen.start, "allow_is_causal_skip": False}
            if "cache_position" in self._arguments:  # how the first releases of transformers 5 give queries
                own["cache_position"] = torch.arange(rows.start, rows.stop, device=self.layout.device)
            masks.append(self._make(**self._arguments | own | {"attention_mask": None}))
        return masks

    @property
    def needs_no_tensor(self) -> bool:
        return all(mask is None for mask in self._masks)

    def blocks(self, length: int, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """For a sample of this length: some of its queries, the keys that they may see, and their mask."""
        for number, (rows, seen) in enumerate(self._spans(length)):
            mask = self._added(number, dtype)
            corner = ..., slice(rows.stop - rows.start), slice(seen.stop - seen.start)
            yield rows, seen, None if mask is None else mask[corner]

    def _added(self, number: int, dtype: torch.dtype) -> Tensor | None:
        """A block's mask as numbers to add. torch would make, and keep, such a copy in every layer."""
        mask = self._masks[number]
        if mask is None or mask.dtype != torch.bool:
            return mask
        if (number, dtype) not in self._numeric:
            blocked = torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype)
            self._numeric[number, dtype] = blocked.masked_fill_(mask, 0)
        return self._numeric[number, dtype]

    def _spans(self, length: int) -> Iterator[tuple[slice, slice]]:
        for start in range(0, length, self.block):
            end = min(start + self.block, length)
            yield slice(start, end), slice(max(0, start - self.block), end)

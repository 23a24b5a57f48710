"""One worker's precision: the contexts that its forward and backward passes run in."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch

from mpt.devices.local import DTYPES, device_for
from mpt.precision.autocast import AutocastState
from mpt.precision.fp32_ops import DEFAULT_FP32_OPS, checked_categories


class Precision:
    """`fp32`, `bf16` or `fp16` on one device. A CPU without the instructions emulates a half type."""

    def __init__(
        self, name: str, device: torch.device | str, fp32_ops: Iterable[str] = DEFAULT_FP32_OPS
    ) -> None:
        if name not in DTYPES:
            raise ValueError(f"precision must be fp32, bf16 or fp16, not {name!r}")
        self.name = name
        self.device = torch.device(device)
        self.dtype = DTYPES[name]
        self.fp32_ops = checked_categories(fp32_ops)
        self.emulated = device_for(self.device).emulates(self.dtype)
        self._forward = AutocastState(self.device.type, True, self.dtype, self.fp32_ops, self.emulated)
        self._backward = replace(self._forward, enabled=False)

    def __repr__(self) -> str:
        return f"Precision({self.name!r}, {str(self.device)!r}, {sorted(self.fp32_ops)})"

    def forward(self) -> AbstractContextManager[None]:
        """For the model and the loss."""
        return nullcontext() if self.name == "fp32" else self._forward.restore()

    def backward(self) -> AbstractContextManager[None]:
        """For `backward()`. It keeps emulation on, and `fp32_ops` for whatever the model recomputes."""
        return nullcontext() if self.name == "fp32" else self._half_backward()

    @contextmanager
    def _half_backward(self) -> Iterator[None]:
        # On a GPU autograd would move to a thread of its own, where this thread's state is unknown.
        with self._backward.restore(), torch.autograd.set_multithreading_enabled(False):
            yield

"""Autocast state: torch's own, with the fp32 categories and emulation beside it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from mpt.devices.local import device_for
from mpt.precision.emulation import HALVES, HalfEmulation
from mpt.precision.fp32_ops import DEFAULT_FP32_OPS, checked_categories, install_rules


class _ThreadState(threading.local):
    """Per thread, because torch's half of the state is."""

    fp32_ops: frozenset[str] = frozenset()
    emulated = False


_thread = _ThreadState()


def _is_listed(category: str) -> bool:
    return category in _thread.fp32_ops


@dataclass(frozen=True)
class AutocastState:
    """A snapshot. It can be restored anywhere: later, in a backward pass, or on another thread."""

    device_type: str
    enabled: bool
    dtype: torch.dtype
    fp32_ops: frozenset[str]
    emulated: bool = False

    @contextmanager
    def restore(self) -> Iterator[None]:
        """Put this state in force, and the former one back on exit."""
        for category in self.fp32_ops:
            install_rules(category, self.device_type, _is_listed)
        before = _thread.fp32_ops, _thread.emulated
        emulation = HalfEmulation() if self.emulated and not _thread.emulated else nullcontext()
        _thread.fp32_ops, _thread.emulated = self.fp32_ops, self.emulated or _thread.emulated
        try:
            # A weight that torch caches under no_grad gets no gradient from its later uses.
            with torch.autocast(self.device_type, self.dtype, self.enabled, cache_enabled=False), emulation:
                yield
        finally:
            _thread.fp32_ops, _thread.emulated = before


def autocast_state(device: torch.device | str = "cpu") -> AutocastState:
    """A snapshot of this thread's state for a device, "disabled" included."""
    kind = torch.device(device).type
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    return AutocastState(kind, enabled, dtype, _thread.fp32_ops, _thread.emulated)


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for this dtype."""
    return device_for(device).is_native(dtype)


def autocast(
    device: torch.device | str,
    dtype: torch.dtype = torch.float16,
    *,
    enabled: bool = True,
    fp32_ops: Iterable[str] = DEFAULT_FP32_OPS,
) -> AbstractContextManager[None]:
    """Like `torch.autocast`, with `fp32_ops` in fp32 on every device, and fast on any CPU."""
    if dtype not in HALVES:
        raise ValueError(f"autocast needs torch.float16 or torch.bfloat16, not {dtype}")
    device = torch.device(device)
    emulated = enabled and device_for(device).emulates(dtype)
    return AutocastState(device.type, enabled, dtype, checked_categories(fp32_ops), emulated).restore()

"""Mixed-precision PyTorch training on devices that don't match.

The names in `__all__` are the public API. Each is imported on first use, so that those which need
no torch, and the command line, start without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpt.balance import BatchSplitter, ElChe, split_batch
    from mpt.devices.discovery import discover
    from mpt.devices.errors import (
        DeviceError,
        DeviceRuntimeError,
        InitializationFailed,
        InvalidDevice,
        InvalidValue,
        OutOfMemory,
    )
    from mpt.devices.selection import select_devices
    from mpt.precision.autocast import AutocastState, autocast, autocast_state
    from mpt.precision.gradients import (
        clip_by_global_norm,
        clip_by_value,
        global_norm,
        has_non_finite,
        tensor_norm,
    )
    from mpt.precision.master import MasterWeights
    from mpt.precision.mode import Precision
    from mpt.precision.modules import checkpoint_modules, keep_fp32
    from mpt.precision.op_log import OpLog
    from mpt.precision.overflows import OverflowCounter
    from mpt.precision.scale_rule import ScalerStatistics
    from mpt.precision.scaler import LossScaler, StepResult
    from mpt.runs.load import load_run
    from mpt.training.el_che_loop import ElCheLoop

__all__ = [
    "AutocastState",
    "BatchSplitter",
    "DeviceError",
    "DeviceRuntimeError",
    "ElChe",
    "ElCheLoop",
    "InitializationFailed",
    "InvalidDevice",
    "InvalidValue",
    "LossScaler",
    "MasterWeights",
    "OpLog",
    "OutOfMemory",
    "OverflowCounter",
    "Precision",
    "ScalerStatistics",
    "StepResult",
    "autocast",
    "autocast_state",
    "checkpoint_modules",
    "clip_by_global_norm",
    "clip_by_value",
    "discover",
    "global_norm",
    "has_non_finite",
    "keep_fp32",
    "load_run",
    "select_devices",
    "split_batch",
    "tensor_norm",
]

_MODULES = {
    "balance": "BatchSplitter ElChe split_batch",
    "devices.discovery": "discover",
    "devices.errors": "DeviceError DeviceRuntimeError InitializationFailed InvalidDevice InvalidValue "
    "OutOfMemory",
    "devices.selection": "select_devices",
    "precision.autocast": "AutocastState autocast autocast_state",
    "precision.gradients": "clip_by_global_norm clip_by_value global_norm has_non_finite tensor_norm",
    "precision.master": "MasterWeights",
    "precision.mode": "Precision",
    "precision.modules": "checkpoint_modules keep_fp32",
    "precision.op_log": "OpLog",
    "precision.overflows": "OverflowCounter",
    "precision.scale_rule": "ScalerStatistics",
    "precision.scaler": "LossScaler StepResult",
    "runs.load": "load_run",
    "training.el_che_loop": "ElCheLoop",
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"mpt.{module}"), name)
    raise AttributeError(f"module 'mpt' has no attribute {name!r}")

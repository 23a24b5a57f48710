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
    from mpt.errors import InputError, MptError, TrainingDiverged, TrainingFailed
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
    from mpt_cli.python_api import train

__all__ = [
    "AutocastState",
    "BatchSplitter",
    "DeviceError",
    "DeviceRuntimeError",
    "ElChe",
    "ElCheLoop",
    "InitializationFailed",
    "InputError",
    "InvalidDevice",
    "InvalidValue",
    "LossScaler",
    "MasterWeights",
    "MptError",
    "OpLog",
    "OutOfMemory",
    "OverflowCounter",
    "Precision",
    "ScalerStatistics",
    "StepResult",
    "TrainingDiverged",
    "TrainingFailed",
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
    "train",
]

_MODULES = {
    "mpt.balance": "BatchSplitter ElChe split_batch",
    "mpt.devices.discovery": "discover",
    "mpt.devices.errors": "DeviceError DeviceRuntimeError InitializationFailed InvalidDevice InvalidValue "
    "OutOfMemory",
    "mpt.devices.selection": "select_devices",
    "mpt.errors": "InputError MptError TrainingDiverged TrainingFailed",
    "mpt.precision.autocast": "AutocastState autocast autocast_state",
    "mpt.precision.gradients": "clip_by_global_norm clip_by_value global_norm has_non_finite tensor_norm",
    "mpt.precision.master": "MasterWeights",
    "mpt.precision.mode": "Precision",
    "mpt.precision.modules": "checkpoint_modules keep_fp32",
    "mpt.precision.op_log": "OpLog",
    "mpt.precision.overflows": "OverflowCounter",
    "mpt.precision.scale_rule": "ScalerStatistics",
    "mpt.precision.scaler": "LossScaler StepResult",
    "mpt.runs.load": "load_run",
    "mpt.training.el_che_loop": "ElCheLoop",
    "mpt_cli.python_api": "train",
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'mpt' has no attribute {name!r}")

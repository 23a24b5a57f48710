"""Choosing the optimizer that the config names."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpt.config import Config, Target
from mpt.config.optimizer import OptimizerConfig
from mpt.config.targets import call_target
from mpt.devices.local import device_for
from mpt.errors import InputError
from mpt.optim.base import Optimizer
from mpt.optim.custom import CustomOptimizer
from mpt.optim.eight_bit import build_adamw_8bit
from mpt.optim.flat import FlatOptimizer
from mpt.optim.groups import ParameterGroup
from mpt.optim.muon import build_muon
from mpt.precision.emulation import HalfEmulation
from mpt.precision.flat import FlatLayout


def build_optimizer(
    config: Config,
    groups: Sequence[ParameterGroup],
    layout: FlatLayout,
    weights: Tensor,
    allocate: Callable[[Tensor], Tensor] = torch.zeros_like,
) -> Optimizer:
    """`allocate` makes a zeroed buffer like `weights`, for each kind of state of a built-in optimizer."""
    section = config.optimizer
    if section.name and section.is_flat:
        return FlatOptimizer(section.name, section.options(), groups, layout, weights, allocate)
    if section.name == "muon":
        # Muon multiplies in bf16, which a CPU without the instructions does many times slower than fp32.
        emulated = device_for(weights.device).emulates(torch.bfloat16)
        make = partial(build_muon, section.options())
        return CustomOptimizer(make, groups, layout, weights, HalfEmulation if emulated else nullcontext)
    if section.name == "adamw-8bit":
        return CustomOptimizer(partial(build_adamw_8bit, section.options()), groups, layout, weights)
    return CustomOptimizer(partial(_call_target, section), groups, layout, weights)


def _call_target(section: OptimizerConfig, groups: list[dict[str, Any]]) -> list[torch.optim.Optimizer]:
    assert section.target
    given = [section.options() | group for group in groups]
    returned = call_target(Target(target=section.target, args=section.args), "optimizer", given)
    optimizers = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not optimizers or not all(isinstance(each, torch.optim.Optimizer) for each in optimizers):
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "nothing"
        raise InputError(
            f"optimizer: {section.target} returned {kinds}; it must return a torch.optim.Optimizer, or a "
            "list of them. A scheduler goes under `schedule`"
        )
    return optimizers

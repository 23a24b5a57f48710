"""Choosing the optimizer that the config names."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mpt.config import Config
from mpt.optim.base import Optimizer
from mpt.optim.custom import CustomOptimizer
from mpt.optim.flat import FlatOptimizer
from mpt.optim.groups import ParameterGroup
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
    if section.name is None:
        return CustomOptimizer(config, groups, layout, weights)
    return FlatOptimizer(section.name, section.options(), groups, layout, weights, allocate)

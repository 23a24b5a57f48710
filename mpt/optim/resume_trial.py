"""Trying whether an optimizer of the user's own goes on from a checkpoint as if it had never stopped."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from mpt.config import Config
from mpt.data.seeding import borrowed_generators, seed_from
from mpt.optim.base import Optimizer, Update
from mpt.optim.build import build_optimizer
from mpt.optim.groups import ParameterGroup
from mpt.precision.flat import FlatLayout
from mpt.runs.events import Note

STEPS_BEFORE, STEPS_AFTER = 3, 8  # enough to see a period of several steps, such as Lookahead's
LONGEST_SIDE = 4
TENSORS_OF_A_KIND = 2


def resume_notes(config: Config, groups: Sequence[ParameterGroup], model: nn.Module) -> list[Note]:
    if config.optimizer.target is None or _resumes_exactly(config, groups, model):
        return []
    message = (
        f"optimizer: {config.optimizer.target} took other steps after a trial save and resume, so a resumed "
        "run would differ from an uninterrupted one. A checkpoint holds the tensors, numbers, strings, lists "
        "and dicts in its `state` and `param_groups`. Keep all of its state there, and none in attributes."
    )
    return [Note(severity="warning", code="optimizer-state", message=message)]


def _resumes_exactly(config: Config, groups: Sequence[ParameterGroup], model: nn.Module) -> bool:
    """On small stand-ins for a few of the weights. True for an optimizer that cannot step on those."""
    parameters = dict(model.named_parameters())
    groups = [replace(group, names=_few(group.names, parameters)) for group in groups]
    shapes = {n: [min(side, LONGEST_SIDE) for side in parameters[n].shape] for g in groups for n in g.names}
    layout = FlatLayout({name: torch.empty(shape) for name, shape in shapes.items()})
    with borrowed_generators():
        weights = torch.randn(layout.size)
        try:
            first = build_optimizer(config, groups, layout, weights)
            _take_steps(first, layout, range(STEPS_BEFORE))
        except Exception:  # it may need the real shapes, or a GPU. Any real fault shows in the first step
            return True
        saved, resumed_weights = first.state_dict(), weights.clone()
        try:
            resumed = build_optimizer(config, groups, layout, resumed_weights)
            tensors = [(name, tensor.clone()) for name, tensor in saved.tensors.items()]
            resumed.load_state_dict(json.loads(json.dumps(saved.values)), tensors)
            for optimizer in first, resumed:
                _take_steps(optimizer, layout, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))
        except Exception:
            return False
    return torch.allclose(weights, resumed_weights, rtol=0, atol=0, equal_nan=True)


def _few(names: Sequence[str], parameters: dict[str, nn.Parameter]) -> list[str]:
    kept, counts = [], Counter[int]()
    for name in names:
        counts[parameters[name].ndim] += 1
        if counts[parameters[name].ndim] <= TENSORS_OF_A_KIND:
            kept.append(name)
    return kept


def _take_steps(optimizer: Optimizer, layout: FlatLayout, steps: range) -> None:
    for step in steps:
        seed_from(step)
        optimizer.step_flat(Update(np.ones(len(layout.names), bool), 1.0, 1.0), torch.randn(layout.size))

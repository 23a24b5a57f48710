"""Sorting the trainable parameters into the optimizer's groups."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mpt.config import Config
from mpt.config.globs import select
from mpt.errors import InputError
from mpt.optim.muon import hidden_matrices
from mpt.runs.units import listed, plural


@dataclass
class ParameterGroup:
    names: list[str]
    options: dict[str, Any] = field(default_factory=dict)  # those that differ from the optimizer's
    lr_scale: float = 1.0
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # that the user set on each parameter
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    sparse: frozenset[str] = frozenset()  # those whose gradients are sparse


def group_parameters(config: Config, model: nn.Module) -> list[ParameterGroup]:
    """The first matching rule wins. The parameters that match none come first, if there are any."""
    left = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # A tied weight answers to each of its names.
    aliases = dict(model.named_parameters(remove_duplicate=False))
    groups = []
    for number, rule in enumerate(config.optimizer.groups):
        matched = {
            id(aliases[n]) for n in select([rule.match], list(aliases), f"optimizer.groups[{number}].match")
        }
        names = [
            name
            for name, p in left.items()
            if id(p) in matched
            and (rule.min_ndim or 0) <= p.ndim
            and (rule.max_ndim is None or p.ndim <= rule.max_ndim)
        ]
        for name in names:
            del left[name]
        groups.append(ParameterGroup(names, rule.options(), rule.lr_scale))
    groups.insert(0, ParameterGroup(list(left)))
    if config.optimizer.name == "muon":
        groups = _divided_for_muon(groups, [None, *(rule.muon for rule in config.optimizer.groups)], model)
    groups = [group for group in groups if group.names]
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
    sparse = {id(table.weight) for table in tables}
    for group in groups:
        group.attributes = {name: dict(vars(aliases[name])) for name in group.names}
        group.shapes = {name: aliases[name].shape for name in group.names}
        group.sparse = frozenset(name for name in group.names if id(aliases[name]) in sparse)
    return groups


def _divided_for_muon(
    groups: list[ParameterGroup], choices: list[bool | None], model: nn.Module
) -> list[ParameterGroup]:
    """Each group in two, whose option "muon" says whether it is Muon's or AdamW's."""
    matrices = {name for name, parameter in model.named_parameters() if parameter.ndim == 2}
    takes = {None: hidden_matrices(model), True: matrices, False: set()}
    divided = [
        ParameterGroup(
            [name for name in group.names if (name in takes[choice]) == muon],
            group.options | {"muon": muon},
            group.lr_scale,
        )
        for muon in (True, False)
        for group, choice in zip(groups, choices, strict=True)
    ]
    if not any(group.names and group.options["muon"] for group in divided):
        raise InputError(
            "optimizer.name: muon has no hidden matrix to train: it takes 2-D weights other than embeddings "
            "and the output layer. Use adamw, or pick matrices with `muon: true` in optimizer.groups"
        )
    return divided


def muon_summary(config: Config, model: nn.Module) -> str:
    """Which weights go to which of the two optimizers, since that rests on a guess."""
    shapes: dict[bool, dict[str, torch.Size]] = {True: {}, False: {}}
    for group in group_parameters(config, model):
        shapes[group.options["muon"]] |= group.shapes
    outer = [name for name, shape in shapes[False].items() if len(shape) > 1]
    among = f", among them {listed(outer)}" if outer else ""
    rest = f", and AdamW {plural(len(shapes[False]), 'other tensor')}{among}" if shapes[False] else ""
    return f"Muon trains {len(shapes[True])} matrices{rest}."

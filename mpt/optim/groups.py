"""Sorting the trainable parameters into the optimizer's groups."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mpt.config import Config
from mpt.config.globs import select


@dataclass
class ParameterGroup:
    names: list[str]
    options: dict[str, Any] = field(default_factory=dict)  # those that differ from the optimizer's
    lr_scale: float = 1.0
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # that the user set on each parameter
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
    groups = [group for group in [ParameterGroup(list(left)), *groups] if group.names]
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
    sparse = {id(table.weight) for table in tables}
    for group in groups:
        group.attributes = {name: dict(vars(aliases[name])) for name in group.names}
        group.sparse = frozenset(name for name in group.names if id(aliases[name]) in sparse)
    return groups

"""Data and models straight from a config's keys, with no training run."""

from pathlib import Path

import numpy as np

from mpt.config import parse_config
from mpt.tasks.build import build_data, build_model, build_objective

OWN_MODEL = {"target": "torch.nn:Linear", "args": {"in_features": 8, "out_features": 3}}


def configure(train, *, model=OWN_MODEL, data=None, steps=1, **keys):
    train = {"path": str(train)} if isinstance(train, Path) else train
    mapping = {"model": model, "data": {"train": train, **(data or {})}, "train": {"steps": steps}, **keys}
    if "hf" in model:
        mapping.setdefault("optimizer", {"lr": 1e-3})
    return parse_config(mapping, Path.cwd())


def data_of(train, **keys):
    return build_data(configure(train, **keys))


def everything_of(train, **keys):
    config = configure(train, **keys)
    data = build_data(config)
    built = build_model(config, data)
    return data, built, build_objective(config, built, data)


def whole(source):
    return source.fetch(np.arange(source.size), 0)

"""Data and models straight from a config's keys, with no training run."""

from pathlib import Path

import numpy as np
import yaml

from mpt.config import dump_config, parse_config
from mpt.runs.migration import read_run_config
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


def as_stored_earlier(tmp_path, config):
    """The config as a release without these keys saved it."""
    tree = yaml.safe_load(dump_config(config))
    del tree["data"]["reading"], tree["data"]["mirror"], tree["train"]["default_prompt"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(tree))
    return read_run_config(tmp_path / "config.yaml")

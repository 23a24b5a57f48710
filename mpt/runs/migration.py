"""Reading a run of an earlier release as one of today's, with the behaviour that it began with."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from mpt.config import Config, load_config

# Keys whose default is not what earlier releases did, each with the value that gives their behaviour.
EARLIER_DEFAULTS: dict[str, Any] = {
    "train.batch_size": 64,
    "model.lora.rank": 8,
    "model.lora.alpha": 16.0,
    "model.lora.dropout": 0.0,
    "model.lora.train_stop_token": False,
    "model.quantize_experts": False,
    "data.mirror": True,
    "data.reading.splits": "join",
    "data.reading.copies": "apart",
    "data.reading.labels": "loose",
    "data.reading.turns": "all",
    "data.reading.fields": "basic",
    "data.reading.dropped": "warn",
    "data.reading.length": "short",
    "train.early_stopping.restore_best": False,
    "train.own_loss_terms": False,
    "train.keep_score_head": False,
    "train.mask_duplicates": False,
    "train.default_prompt": False,
    "train.quantize_reference": False,
}

SectionT = TypeVar("SectionT", bound=BaseModel)


def read_run_config(path: Path) -> Config:
    """Read a run's config.yaml. It holds every key of its release, so a key that it lacks came later."""
    return _with_unset(load_config(path), EARLIER_DEFAULTS)


def with_defaults_of(saved: Config, config: Config) -> Config:
    """Return the config of a resume. Where it leaves a changed default unset, the run's own value stays."""
    # A section that only the resume adds, such as train.early_stopping, has today's defaults.
    keys = [key for key in EARLIER_DEFAULTS if "." not in key or _value(saved, key.rpartition(".")[0])]
    return _with_unset(config, {key: _value(saved, key) for key in keys})


def _with_unset(config: Config, values: dict[str, Any]) -> Config:
    for key, value in values.items():
        config = _set_if_unset(config, key, value)
    return config


def _set_if_unset(section: SectionT, key: str, value: Any) -> SectionT:
    name, _, rest = key.partition(".")
    if name not in type(section).model_fields:  # such as a key of file sources, where this one is a target
        return section
    if not rest:
        unset = name not in section.model_fields_set and getattr(section, name) != value
        return section.model_copy(update={name: value}) if unset else section
    inner = getattr(section, name)
    if not isinstance(inner, BaseModel) or (changed := _set_if_unset(inner, rest, value)) is inner:
        return section
    return section.model_copy(update={name: changed})


def _value(config: Config, key: str) -> Any:
    value: Any = config
    for name in key.split("."):
        value = getattr(value, name, None)
    return value

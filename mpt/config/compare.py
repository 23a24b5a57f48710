"""What differs between two configs: of two hosts, two runs, or a run and its resume."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from mpt.config.paths import GLOB_KEYS, MAYBE_PATH_KEYS, TARGET_KEYS, text_at
from mpt.config.root import Config
from mpt.config.secrets import without_secrets


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key that differs, credentials apart.

    Lists are compared whole, and a missing key is None.
    """
    return _differences(without_secrets(a), without_secrets(b))


def _differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    found = {}
    for key in {**a, **b}:
        left, right = a.get(key), b.get(key)
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            found.update({f"{key}.{inner}": pair for inner, pair in _differences(left, right).items()})
        elif left != right:
            found[str(key)] = (left, right)
    return found


def portable(config: Config) -> dict[str, Any]:
    """Return the config as JSON values, without what may differ among hosts.

    That is its name, workers, trackers, credentials and paths. A file target keeps its file's name, and
    any other path becomes `<path>`. So does an absolute path among a target's `args`.
    """
    local = {"distributed": {"workers"}, "log": {"wandb", "mlflow", "target"}}
    tree = without_secrets(config).model_dump(mode="json", exclude={"name": True, "workdir": True, **local})
    for key in (*GLOB_KEYS, *MAYBE_PATH_KEYS, "model.init_from"):
        for parent, name in text_at(tree, key):
            parent[name] = _without_path(parent[name])
    for key in (*TARGET_KEYS, "model.name", "model.hf"):
        for parent, name in text_at(tree, key):
            if name == "target":
                parent[name] = PurePath(parent[name]).name
            parent["args"] = {argument: _without_path(value) for argument, value in parent["args"].items()}
    return tree


def _without_path(value: Any) -> Any:
    return "<path>" if isinstance(value, str) and PurePath(value).is_absolute() else value

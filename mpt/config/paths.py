"""Spell out short forms and make paths absolute, before one file's keys are laid over another's."""

import copy
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mpt.config.data import target_or_path
from mpt.config.model import name_or_target
from mpt.config.targets import is_target


def _target_only(given: Any) -> Any:
    return {"target": given} if is_target(given) else given


_SOURCES = ("data.train", "data.val")
_CALLABLES = (
    "loss",
    "step",
    "batch_loss",
    "eval_step",
    "metrics",
    "preview",
    "data.collate",
    "data.val_collate",
    "data.sample_weights",
)
_SHORT_FORMS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("model", "optimizer", "schedule"), name_or_target),
    **dict.fromkeys(_SOURCES, target_or_path),
    **dict.fromkeys((*_CALLABLES, "log.target"), _target_only),
}
TARGET_KEYS = tuple(f"{key}.target" for key in _SHORT_FORMS)
GLOB_KEYS = tuple(f"{source}.{key}" for source in _SOURCES for key in ("path", "labels"))
PATH_KEYS = ("workdir", "model.init_from")
MAYBE_PATH_KEYS = ("model.hf", "data.chat_template", "data.train.hf", "data.val.hf")


def anchored(mapping: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A copy in which nothing depends on the folder that it was written in."""
    tree = copy.deepcopy(dict(mapping))
    for key, expand in _SHORT_FORMS.items():
        for parent, name in text_at(tree, key):
            parent[name] = expand(parent[name])
    rules = (
        (TARGET_KEYS, _absolute_target),
        (GLOB_KEYS, _absolute_glob),
        (PATH_KEYS, _absolute),
        (MAYBE_PATH_KEYS, _absolute_if_path),
    )
    for keys, rule in rules:
        for key in keys:
            for parent, name in text_at(tree, key):
                parent[name] = rule(str(parent[name]), folder)
    return tree


def text_at(tree: Any, key: str) -> Iterator[tuple[Any, Any]]:
    """Yield each container and name under which a dotted key holds text. A list of sources has several."""
    section, _, rest = key.partition(".")
    value = tree.get(section) if isinstance(tree, dict) else None
    entries = value if isinstance(value, list) and section in ("train", "val") else None
    if rest:
        for inner in entries or [value]:
            yield from text_at(inner, rest)
    elif entries:
        yield from (
            (entries, at) for at, entry in enumerate(entries) if isinstance(entry, str | Path) and entry
        )
    elif isinstance(value, str | Path) and value:
        yield tree, section


def _absolute(text: str, folder: Path) -> str:
    path = folder.absolute() / os.path.expanduser(text)
    # Behind a symbolic link, `..` is not the folder that the text suggests.
    return str(path.parent.resolve() / path.name if ".." in path.parent.parts else os.path.normpath(path))


def _absolute_target(text: str, folder: Path) -> str:
    source, _, name = text.rpartition(":")
    return f"{_absolute(source, folder)}:{name}" if source.endswith(".py") else text


def _absolute_glob(text: str, folder: Path) -> str:
    literal = _absolute(text, folder)
    if glob.escape(text) == text or os.path.exists(literal):
        return literal
    # A folder named `run [2]` is no part of the pattern.
    return _absolute(text, Path(glob.escape(str(folder.absolute()))))


def _absolute_if_path(text: str, folder: Path) -> str:
    path = _absolute(text, folder)
    return path if text.startswith(("./", "../", "~/")) or os.path.exists(path) else text

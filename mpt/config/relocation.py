"""Rewriting a config's absolute paths for a project that has been moved or copied."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mpt.config.paths import GLOB_KEYS, MAYBE_PATH_KEYS, PATH_KEYS, TARGET_KEYS, text_at
from mpt.config.root import Config


@dataclass(frozen=True)
class Location:
    """A file, folder or glob that a config key names."""

    key: str
    path: str
    name: str | None = None  # of a target, inside its file or module
    module: str | None = None  # of a `package.module:name` target, whose `path` is its file in `workdir`

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path) or (
            self.key in GLOB_KEYS and any(glob.iglob(self.path, recursive=True))
        )

    @property
    def value(self) -> str:
        """As the config writes it."""
        return f"{self.module or self.path}:{self.name}" if self.name else self.path

    def moved(self, old: Path, new: Path) -> "Location":
        """The location that lies to `new` as this one lies to `old`."""
        candidates = [(str(old), str(new))]
        if self.key in GLOB_KEYS:  # a pattern has its folder escaped, and a plain path does not
            candidates.append((glob.escape(str(old)), glob.escape(str(new))))
        paths = [os.path.normpath(os.path.join(to, os.path.relpath(self.path, at))) for at, to in candidates]
        found = [Location(self.key, path, self.name, self.module) for path in paths]
        return next((location for location in found if location.exists), found[0])


def locations(config: Config) -> Iterator[Location]:
    """Everything on disk that the config names, apart from `workdir`."""
    tree = config.model_dump(mode="json")
    for key in TARGET_KEYS:
        for parent, field in text_at(tree, key):
            source, _, name = parent[field].rpartition(":")
            if source.endswith(".py"):
                yield Location(key, source, name)
            else:
                stem = str(config.workdir.joinpath(*source.split(".")))
                yield from (Location(key, stem + end, name, source) for end in (".py", "/__init__.py"))
    for key in (*GLOB_KEYS, *MAYBE_PATH_KEYS, *PATH_KEYS):
        for parent, field in text_at(tree, key):
            if key != "workdir" and os.path.isabs(parent[field]):
                yield Location(key, parent[field])


def relocated(config: Config, old: Path, new: Path) -> Config:
    """The config of a project that was in `old` and is in `new`. What is not found there keeps its path."""
    tree = config.model_dump(mode="json")
    for location in locations(config):
        if (moved := location.moved(old, new)).exists:
            for parent, field in text_at(tree, location.key):
                if parent[field] == location.value:  # and not another entry of a list
                    parent[field] = moved.value
    if (workdir := Location("workdir", str(config.workdir)).moved(old, new)).exists:
        tree["workdir"] = workdir.path
    return Config.model_validate(tree)

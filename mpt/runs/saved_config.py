"""A run's own config, with its paths followed to wherever the project is now."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from mpt.config import Config
from mpt.config.load import read_config_values
from mpt.config.relocation import locations, relocated
from mpt.config.secrets import with_secrets_of
from mpt.errors import InputError
from mpt.runs.events import Launched
from mpt.runs.folder import RunFolder
from mpt.runs.migration import read_run_config
from mpt.runs.reader import EventReader


def load_saved_config(run: RunFolder) -> Config:
    """Read config.yaml, with the credentials that the user's own config file still holds.

    If the project was moved or copied with the run, its paths lead to the new place.
    """
    return with_unsaved_secrets(run, _followed(run, read_run_config(run.config)))


def with_unsaved_secrets(run: RunFolder, config: Config) -> Config:
    """Return the config with the run's credentials, read again from the file that it was started with."""
    if files := [each.config_file for each in _launches(run) if each.config_file]:
        with contextlib.suppress(InputError):
            original = read_config_values(config.workdir / files[-1])
            return with_secrets_of(original, config, unsaved_keys(run))
    return config


def unsaved_keys(run: RunFolder) -> list[str]:
    """Return the config keys whose credentials the run was given, and did not save."""
    return list(dict.fromkeys(key for launch in _launches(run) for key in launch.secret_keys))


def _followed(run: RunFolder, config: Config) -> Config:
    for old, new in _possible_moves(run, config):
        if _holds_project(config, old, new):
            return relocated(config, old, new)
    if not config.workdir.exists() and all(each.exists or each.module for each in locations(config)):
        return config.model_copy(update={"workdir": Path.cwd()})  # it needs nothing from the old folder
    return config


def recorded_folder(run: RunFolder, config: Config) -> Path | None:
    """Where the run was when it last used `config`. Runs of release 0.1 do not say."""
    # A launch that was killed before its workers accepted a new workdir left config.yaml as it was.
    folders = [each.folder for each in _launches(run) if each.folder and each.workdir == str(config.workdir)]
    return Path(folders[-1]) if folders else None


def _launches(run: RunFolder) -> list[Launched]:
    return [event for event in EventReader(run.launcher_events).read() if isinstance(event, Launched)]


def _possible_moves(run: RunFolder, config: Config) -> Iterator[tuple[Path, Path]]:
    """Pairs of a folder that held the project and one that may hold it now, the likeliest first."""
    here, workdir, was = Path(os.path.abspath(run.path)), config.workdir, recorded_folder(run, config)
    if was and was.resolve() != here.resolve():
        root = Path(os.path.commonpath([was, workdir]))
        yield root, Path(os.path.normpath(here / os.path.relpath(root, was)))
    words = {word.removeprefix("--run-dir=") for launch in _launches(run) for word in launch.command}
    in_place = str(here) in words or here.resolve().is_relative_to(workdir.resolve())
    if not workdir.exists() or not (was or in_place):
        yield from ((old, new) for new in here.parents for old in (workdir, *workdir.parents))


def _holds_project(config: Config, old: Path, new: Path) -> bool:
    """Whether `new` has code that `old` had, or data where the project has no code."""
    inside = [each for each in locations(config) if Path(each.path).is_relative_to(old)]
    found = [each for each in inside if each.moved(old, new).exists]
    # A module that is in neither place is an installed one.
    has_code = any(each.name and (each.exists or not each.module) for each in inside)
    return any(each.name for each in found) if has_code else bool(found)

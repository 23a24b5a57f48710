"""Noticing that a sweep's data, code or starting weights have changed, after which trials do not compare."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mpt import cache
from mpt.checkpoint.store import listed, read_state
from mpt.config import Config
from mpt.config.relocation import locations
from mpt.errors import MptError
from mpt.launch.run_folder.source_files import changed_listed_files, digest_files, hash_source_files
from mpt.runs.folder import RunFolder, replacing

_RECORD = "inputs.json"
_NO_EFFECT_ON_DATA = (
    "optimizer",
    "schedule",
    "ema",
    "train",
    "precision",
    "distributed",
    "checkpoint",
    "log",
)


class InputFiles:
    """The files that each trial has trained on, as digests that the sweep's folder keeps."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._digests: dict[str, str] = {}  # by path, as the sweep first found them
        self._code: dict[str, str] = {}
        self._images: dict[str, list[str]] = {}  # what `changed_images` found, by a trial's record
        self._recorded: dict[str, dict[str, str]] = {}  # by trial
        with contextlib.suppress(OSError, ValueError):
            self._recorded |= json.loads((folder / _RECORD).read_bytes())

    def changed_since_trained(self, trial: str, config: Config) -> list[str]:
        """Return the inputs of a trial that are not what they were when it last started."""
        now, then = self._describe(config), self._recorded.get(trial, {})
        changed = [name for name, digest in now.items() if then.get(name, digest) != digest]
        return changed or self.changed_images(trial, config)

    def changed_images(self, trial: str, config: Config) -> list[str]:
        """Return the sources whose records name images that have changed since a trial last started."""
        folder = RunFolder(self._folder / trial)
        if not folder.listed_files.exists():
            return []
        # Most trials have the same record, and a large one takes a while to check.
        key = cache.digest(
            [folder.listed_files.read_text(), config.data.model_dump(include={"train", "val"})]
        )
        if key not in self._images:
            self._images[key] = changed_listed_files(folder, config, thorough=True)
        return self._images[key]

    def changed_during_sweep(self, config: Config) -> list[str]:
        """Read the inputs again, and return those that are not what this command first found."""
        first, now = self._describe(config), InputFiles(self._folder)._describe(config)
        return [name for name, digest in now.items() if first.get(name, digest) != digest]

    def record(self, trial: str, config: Config) -> None:
        self._recorded[trial] = self._describe(config)
        with replacing(self._folder / _RECORD) as draft:
            draft.write_text(json.dumps(self._recorded, indent=2))

    def _describe(self, config: Config) -> dict[str, str]:
        found: dict[str, str] = defaultdict(str)
        for name, digest in hash_source_files(config).items():
            found[name] = self._code.setdefault(name, digest)
        for each in locations(config):
            if each.name is None and each.exists:
                if each.path not in self._digests:
                    self._digests[each.path] = digest_files(each.path, self._folder, thorough=True)
                found[each.key.removesuffix(".path")] += self._digests[each.path]
        return found


def trained_on_other_data(trials: Sequence[RunFolder]) -> set[Path]:
    """Return the trials whose samples differ from those of a later trial with the same settings.

    This sees what the files cannot show: a data set on the hub, or one that the user's code reads.
    """
    states = []
    for trial in trials:
        with contextlib.suppress(MptError, OSError, ValueError):
            last = max(listed(trial.checkpoints), key=lambda path: path.stat().st_mtime)
            states.append((last.stat().st_mtime, trial.path, read_state(last)["identity"]))
    latest: dict[str, object] = {}
    stale = set()
    for _, path, identity in sorted(states, reverse=True):
        settings = {key: value for key, value in identity["config"].items() if key not in _NO_EFFECT_ON_DATA}
        if latest.setdefault(cache.digest(settings), identity["data"]) != identity["data"]:
            stale.add(path)
    return stale

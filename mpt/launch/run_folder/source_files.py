"""Finding the user's code and data files, and noticing at a resume that one has been edited."""

import ast
import contextlib
import glob
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mpt import cache
from mpt.config import Config
from mpt.config.relocation import locations
from mpt.runs import units
from mpt.runs.events import Launched, Note, Started
from mpt.runs.folder import RunFolder, replacing
from mpt.runs.load import is_run
from mpt.runs.reader import EventReader, last_event

_NO_EFFECT_ON_TRAINING = ("preview.target", "log.target.target")
_OWN_PACKAGE = Path(__file__).parents[2]
_CLOCK_SLACK = 5.0
# Past either limit, files are not read for their digest, since that would hold up the start.
_MOST_BYTES = 2**30
_MOST_FILES = 20_000


def hash_source_files(config: Config) -> dict[str, str]:
    """The SHA-256 of each target's file and of the user's files that it imports, by path from `workdir`."""
    targets = (each for each in locations(config) if each.name and each.key not in _NO_EFFECT_ON_TRAINING)
    pending, hashes = [Path(each.path) for each in targets], {}
    while pending:
        path = pending.pop()
        name = os.path.relpath(path, config.workdir)
        if name not in hashes and not path.is_relative_to(_OWN_PACKAGE):
            # The workers report a file that is missing or does not parse.
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                source = path.read_bytes()
                hashes[name] = hashlib.sha256(source).hexdigest()
                pending += _imported_files(ast.parse(source), path, config.workdir)
    return dict(sorted(hashes.items()))


def hash_data_files(config: Config, run: Path) -> dict[str, str]:
    """Return a digest of the files of `data.train`, and one of those of `data.val`."""
    found: dict[str, str] = {}
    for each in locations(config):
        if each.name is None and each.key.startswith(("data.train", "data.val")) and each.exists:
            key = _side(each.key)
            with contextlib.suppress(OSError):  # the workers report a file that cannot be read
                found[key] = found.get(key, "") + digest_files(each.path, run.resolve())
    return found


def changed_data_files(folder: RunFolder, config: Config) -> list[str]:
    """Return the keys of the sources whose files are not what they were at the run's last launch."""
    launched = last_event(folder.launcher_events, Launched)
    then, now = launched.data_files if launched else {}, hash_data_files(config, folder.path)
    return [key for key, digest in now.items() if then.get(key, digest) != digest]


def digest_files(pattern: str, apart_from: Path, thorough: bool = False) -> str:
    """Return a digest of the files of a path or a glob, without any in the folder `apart_from`.

    Very many or very large files are known by the sizes of the first, or if `thorough` by the sizes
    and times of all.
    """
    files = itertools.islice(_files(pattern, apart_from), None if thorough else _MOST_FILES + 1)
    return _digest(list(files), thorough)


def record_listed_files(folder: RunFolder, config: Config, listed: Mapping[str, Sequence[str]]) -> None:
    """Keep the images that each source's records name. Only a worker can read records, and so find them."""
    record = {}
    for key, paths in listed.items():
        if paths:
            root = _folder_of(config, key)
            names = [path.removeprefix(os.path.join(root, "")) for path in paths]
            files = _present(root, names)
            record[key] = {"names": names, "digest": _digest(files, False), "thorough": _digest(files, True)}
    if record or folder.listed_files.exists():
        with replacing(folder.listed_files) as draft:
            draft.write_text(json.dumps(record))


def changed_listed_files(folder: RunFolder, config: Config, thorough: bool = False) -> list[str]:
    """Return the keys of the sources whose images are not what `record_listed_files` last found."""
    changed = []
    with contextlib.suppress(OSError, ValueError, KeyError):  # an earlier release kept no record
        for key, then in json.loads(folder.listed_files.read_bytes()).items():
            files = _present(_folder_of(config, key), then["names"])
            # Data that is gone altogether is not compared, as in `hash_data_files`.
            if files and _digest(files, thorough) != then["thorough" if thorough else "digest"]:
                changed.append(_side(key))
    return list(dict.fromkeys(changed))


def _side(key: str) -> str:
    return ".".join(key.split(".")[:2])


def _folder_of(config: Config, key: str) -> Path:
    """Return the folder that holds the data of a source's side, with which its images may be moved."""
    paths = (each.path for each in locations(config) if each.name is None and _side(each.key) == _side(key))
    return next((Path(path).parent for path in paths), config.workdir)


def _present(root: Path, names: Sequence[str]) -> list[Path]:
    return list(filter(os.path.isfile, map(root.joinpath, names)))


def _digest(files: list[Path], thorough: bool) -> str:
    root = os.path.commonpath(files) if files else ""
    stats = {os.path.relpath(file, root): file.stat() for file in files}
    if len(files) > _MOST_FILES or sum(stat.st_size for stat in stats.values()) > _MOST_BYTES:
        return cache.digest({name: (s.st_size, thorough and int(s.st_mtime)) for name, s in stats.items()})
    stamp = cache.stamps(files)
    if not (digest := cache.recall("file-digests", stamp)):
        digest = cache.digest({os.path.relpath(file, root): _content_digest(file) for file in files})
        cache.remember("file-digests", stamp, digest)
    return str(digest)


def edited_code_notes(folder: RunFolder, config: Config) -> list[Note]:
    """A warning that names the files which have changed since the run last trained."""
    started = last_event(folder.worker_events, Started)
    events = list(EventReader(folder.launcher_events).read())
    launches = [
        each for each in events if isinstance(each, Launched) and started and each.time <= started.time
    ]
    if not launches:
        return []
    now, then = hash_source_files(config), launches[-1].source_files
    if then is not None:
        edited = [name for name, digest in now.items() if then.get(name, digest) != digest]
    elif abs(folder.launcher_events.stat().st_mtime - events[-1].time) < _CLOCK_SLACK:
        # Release 0.1 kept no hashes, but the files' times serve unless a copy has reset them.
        edited = [name for name in now if (config.workdir / name).stat().st_mtime > launches[-1].time]
    else:
        message = (
            f"This run kept no record of its code, so an edit to {units.listed(list(now))} goes unnoticed."
        )
        return [Note(severity="info", code="code-unchecked", message=message)] if now else []
    message = (
        f"{units.listed(edited)} changed since this run last trained. It goes on with the edited code, "
        "so the result can differ from that of an uninterrupted run."
    )
    return [Note(severity="warning", code="code-changed", message=message)] if edited else []


def _imported_files(tree: ast.AST, path: Path, workdir: Path) -> Iterator[Path]:
    """The files that the imports in `path` can lead to, in the folders where a target's imports look."""
    package_root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    for node in ast.walk(tree):
        roots = [package_root, workdir, path.parent]
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            roots = list(path.parents)[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for root in dict.fromkeys(roots):
            for parts in (module.split(".") for module in modules):
                for stem in (root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)):
                    yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))


def _files(pattern: str, apart_from: Path) -> Iterator[Path]:
    """Yield the files of a path or a glob, without hidden ones and without what mpt itself writes."""
    for match in [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True)):
        if os.path.isfile(match) and not Path(match).resolve().is_relative_to(apart_from):
            yield Path(match)
        if os.path.isdir(match) and match == pattern and is_run(Path(match)):
            yield from sorted(Path(match).rglob("*.safetensors"))
        elif os.path.isdir(match) and Path(match).resolve() != apart_from:
            for child in sorted(Path(match).iterdir()):
                if not child.name.startswith((".", "__pycache__")) and not is_run(child):
                    yield from _files(str(child), apart_from) if child.exists() else ()


def _content_digest(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:  # the workers report what they cannot read
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""

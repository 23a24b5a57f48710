"""Finding the user's Python files, and noticing at a resume that one has been edited."""

import ast
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from mpt.config import Config
from mpt.config.relocation import locations
from mpt.runs import units
from mpt.runs.events import Launched, Note, Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader, last_event

_NO_EFFECT_ON_TRAINING = ("preview.target", "log.target.target")
_OWN_PACKAGE = Path(__file__).parents[2]
_CLOCK_SLACK = 5.0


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

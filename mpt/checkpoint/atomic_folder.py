"""Writing a folder that appears whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from mpt.checkpoint.durable import sync_path
from mpt.errors import MptError, describe_full_disk

DRAFT = ".mpt-partial"
_CONFIGS = ("config.json", "adapter_config.json")  # `from_pretrained` loads nothing without one


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A hidden folder to fill. Its files appear in `path`, a new or empty folder, when the block ends."""
    # A folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    existed, target = path.is_dir(), path.resolve()
    with draft_folder(path, inside=existed) as draft:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync_path(written)
        if existed:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name in _CONFIGS):
                entry.rename(target / entry.name)
        else:
            draft.rename(target)
        sync_path(draft.parent)


@contextlib.contextmanager
def draft_folder(path: Path, inside: bool = False) -> Iterator[Path]:
    """A hidden folder beside `path`, or inside it, to make `path` in. What is left in it is deleted."""
    target = path.resolve()
    draft = target / DRAFT if inside else target.with_name(f".{target.name}{DRAFT}")
    try:
        shutil.rmtree(draft, ignore_errors=True)  # left by a writer that was killed
        draft.mkdir(parents=True)
        yield draft
    except Exception as error:
        if line := describe_full_disk(error, path):
            raise MptError(line) from error
        if isinstance(error, OSError) and error.strerror:
            raise MptError(f"cannot write {path}: {error.strerror} ({error.filename})") from error
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""The per-user cache: measurements and prepared data, all of which can be made again."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def cache_dir(topic: str) -> Path:
    """The folder for one topic. It may not exist yet."""
    if chosen := os.environ.get("MPT_CACHE_DIR"):
        return Path(chosen) / topic
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpt" / topic


def digest(key: object) -> str:
    """A short, stable name for any JSON-like value."""
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:24]


def stamps(files: Iterable[Path]) -> str:
    """A name for these files as they are now, which changes when any of them does."""
    stats = ((str(file), file.stat()) for file in files)
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


def recall(topic: str, key: object) -> Any:
    """The value remembered under `key`, or None."""
    try:
        return json.loads((cache_dir(topic) / f"{digest(key)}.json").read_bytes())
    except (OSError, ValueError):
        return None


def remember(topic: str, key: object, value: object) -> None:
    """Store a JSON value. A cache that cannot be written only costs a measurement next time."""
    folder = cache_dir(topic)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".tmp", delete=False) as file:
            json.dump(value, file)
        os.replace(file.name, folder / f"{digest(key)}.json")

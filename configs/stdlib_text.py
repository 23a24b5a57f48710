"""Real text that every Python user has."""

import sysconfig
from pathlib import Path


def source_files() -> Path:
    """A target may return a path or a glob, which is then read as a file source."""
    return Path(sysconfig.get_path("stdlib")) / "*.py"

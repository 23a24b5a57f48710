"""What started a run, and from which code."""

import os
import platform
import re
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from mpt.config import Config
from mpt.config.secrets import secret_keys
from mpt.launch.run_folder.source_files import hash_data_files, hash_source_files
from mpt.redaction import HIDDEN, redact, secrets_in_arguments
from mpt.runs.events import Launched
from mpt.runs.folder import RunFolder


def describe_launch(
    config: Config, restart: int, folder: RunFolder | None = None, config_file: Path | None = None
) -> Launched:
    commit, dirty = _git_state(config.workdir)
    secrets = secret_keys(config)
    return Launched(
        name=config.name,
        host=socket.gethostname(),
        pid=os.getpid(),
        command=[Path(sys.argv[0]).name, *_arguments()],
        restart=restart,
        versions={
            "python": platform.python_version(),
            "mpt": version("mpt-train"),
            "torch": version("torch"),
        },
        git_commit=commit,
        git_dirty=dirty,
        folder=os.path.abspath(folder.path) if folder else None,
        workdir=str(config.workdir),
        source_files=hash_source_files(config),
        data_files=hash_data_files(config, folder.path) if folder else {},
        secret_keys=secrets,
        config_file=os.path.relpath(config_file, config.workdir) if config_file and secrets else None,
    )


def _arguments() -> list[str]:
    """Return the command's arguments without credentials, even those too short to hide in other text."""
    words = sys.argv[1:]
    for secret in sorted(secrets_in_arguments(words), key=len, reverse=True):
        words = [re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, word) for word in words]
    return [redact(word).encode(errors="replace").decode() for word in words]


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"


def _git_state(folder: Path) -> tuple[str | None, bool]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=2, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None, False
    lines = status.stdout.decode(errors="replace").splitlines()
    heads = [line.split()[-1] for line in lines if line.startswith("# branch.oid ") and "(" not in line]
    return (heads[0] if heads else None), any(not line.startswith("#") for line in lines)

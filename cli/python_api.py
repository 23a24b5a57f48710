"""`mpt.train`: what the command `mpt train` does, for a script or a notebook."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpt.config import load_config, parse_config
from mpt.config.objects import with_targets_for_objects
from mpt.errors import InputError, TrainingDiverged, TrainingFailed
from mpt.launch import launcher
from mpt.runs.load import load_run
from mpt.runs.run import Run
from mpt.worker.heartbeat import SCRATCH_VARIABLE
from mpt_cli.views.live import RunView
from mpt_cli.views.notebook import NotebookView, in_notebook
from mpt_cli.views.summary import print_summary


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Run:
    """Train in worker processes, as `mpt train` does, and return the run as `load_run` reads it.

    `config` is a YAML file, or a mapping whose paths are relative to the current folder. Overrides are
    `"KEY=VALUE"`. With `resume`, the run in `run_dir` goes on if there is one, and starts otherwise.

    Raises `InputError` for a bad config or bad data, and `TrainingFailed` for a run that fails or diverges.
    An interrupt saves a checkpoint, and then raises `KeyboardInterrupt`.
    """
    if SCRATCH_VARIABLE in os.environ:
        raise InputError(
            "A worker called mpt.train while it imported your code. "
            'Put the call under `if __name__ == "__main__":`.'
        )
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a YAML file's path or a mapping, not {type(config).__name__}.")
    if not all(isinstance(override, str) for override in overrides):
        raise InputError('Each override is an argument of its own, and text such as "optimizer.lr=1e-3".')
    if not isinstance(resume, bool) or (resume and run_dir is None):
        raise InputError("To resume, give the run's folder as run_dir, and resume=True.")
    if isinstance(config, Mapping):
        file, loaded = None, parse_config(with_targets_for_objects(config), Path.cwd(), overrides)
    else:
        file, loaded = Path(config), load_config(Path(config), overrides)
    result = launcher.train(
        loaded,
        None if run_dir is None else Path(run_dir),
        config_file=file,
        resume=resume,
        open_view=NotebookView if in_notebook() else RunView,
    )
    ended, run = result.ended, load_run(result.folder.path)
    if ended.status in ("failed", "diverged"):
        kind = TrainingDiverged if ended.status == "diverged" else TrainingFailed
        raise kind("\n".join(filter(None, (ended.message, ended.traceback))), run)
    if result.already_finished:
        print(ended.message)
    else:
        print_summary(result.folder, ended)
    if ended.exit_status == 128 + signal.SIGINT:
        raise KeyboardInterrupt(
            f"{ended.message} To go on, call mpt.train with run_dir={str(result.folder.path)!r}, resume=True."
        )
    if ended.exit_status == 128 + signal.SIGTERM:  # whoever sent it wants the whole script to end
        raise SystemExit(ended.exit_status)
    return run

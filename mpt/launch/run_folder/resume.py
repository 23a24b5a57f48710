"""What a resume starts from: the saved config and the newest whole checkpoint."""

import shlex
from pathlib import Path

from mpt.checkpoint.store import newest_whole
from mpt.config import Config, load_config, with_overrides
from mpt.config.compare import differences, portable
from mpt.errors import InputError
from mpt.launch.run_folder.claim import holds_run
from mpt.runs.events import Ended, Launched, Note, Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import last_event


def saved_config(folder: RunFolder, overrides: list[str]) -> Config:
    if not (holds_run(folder) and folder.config.exists()):
        raise InputError(
            f"{folder.path} holds no run to resume. Give the folder that holds config.yaml and events/. "
            "With several hosts only node 0 has it; the others run the command that they began with."
        )
    last_event(folder.launcher_events, Launched)  # refuses a newer format
    return with_overrides(load_config(folder.config), overrides)


def is_finished(folder: RunFolder, config: Config) -> bool:
    """Whether the run completed and `config` asks for no more of it."""
    last = last_event(folder.launcher_events, Launched, Ended)
    completed = isinstance(last, Ended) and last.status == "completed"
    if not completed or not (started := last_event(folder.worker_events, Started)):
        return False
    saved = load_config(folder.config)
    if config.train.steps is not None:
        more = config.train.steps > started.total_steps
    elif saved.train.epochs is not None:
        more = (config.train.epochs or 0) > saved.train.epochs
    else:
        more = (config.train.epochs or 0) * (started.steps_per_epoch or 0) > started.total_steps
    if more:
        return False
    keys = differences(portable(saved), portable(config))
    if changed := [key for key in keys if key.startswith(("model.", "data.train", "data.val"))]:
        raise InputError(
            f"{folder.path} holds a finished run with another {' and '.join(changed)}. "
            "To train this one, start a new run in another folder."
        )
    return True


def find_checkpoint(folder: RunFolder, expected: bool) -> tuple[Path | None, list[Note]]:
    """The checkpoint to go on from, and warnings. One is `expected` on a resume or a restart."""
    checkpoint, passed_over = newest_whole(folder.checkpoints)
    if checkpoint is None and folder.model.exists():
        raise InputError(
            f"{folder.path} has no whole checkpoint, and starting over would overwrite {folder.model.name}. "
            "To train on from those weights, start a new run with "
            f"model.init_from={shlex.quote(str(folder.model))}"
        )
    instead = f" Going on from {checkpoint.name}." if checkpoint else ""
    messages = [f"Passed over a checkpoint: {reason.rstrip('.')}.{instead}" for reason in passed_over]
    notes = [Note(severity="warning", code="checkpoint-passed-over", message=message) for message in messages]
    if checkpoint is None and expected:
        message = "There is no whole checkpoint, so training starts over from step 0."
        notes.append(Note(severity="warning", code="started-over", message=message))
    return checkpoint, notes

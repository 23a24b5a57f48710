"""What a resume starts from: the saved config and the newest whole checkpoint."""

import shlex
from pathlib import Path

from mpt.checkpoint.store import newest_whole
from mpt.config import Config, with_overrides
from mpt.config.compare import differences, portable
from mpt.config.relocation import locations, relocated
from mpt.config.secrets import secret_keys
from mpt.errors import InputError
from mpt.launch.run_folder.claim import holds_run, resume_command
from mpt.launch.run_folder.source_files import changed_data_files, changed_listed_files
from mpt.runs.events import Ended, Launched, Note, Started
from mpt.runs.folder import RunFolder
from mpt.runs.migration import read_run_config
from mpt.runs.reader import last_event
from mpt.runs.saved_config import load_saved_config, recorded_folder, unsaved_keys, with_unsaved_secrets
from mpt.runs.units import listed


def resumed_config(folder: RunFolder, overrides: list[str]) -> Config:
    """The run's config with overrides. One of `workdir` says where the project is now."""
    if not (holds_run(folder) and folder.config.exists()):
        raise InputError(
            f"{folder.path} holds no run to resume. Give the folder that holds config.yaml and events/. "
            "With several hosts only node 0 has it; the others run the command that they began with."
        )
    saved = load_saved_config(folder)
    workdir = with_overrides(saved, overrides).workdir
    if not workdir.is_dir():
        raise InputError(
            f"{folder.path} was trained in {workdir}, which is gone. Say where that folder is now: "
            f"{resume_command(folder)} workdir=/new/place"
        )
    if workdir == saved.workdir:
        return with_overrides(saved, overrides)
    others = [override for override in overrides if override.partition("=")[0].strip() != "workdir"]
    return with_overrides(with_unsaved_secrets(folder, relocated(saved, saved.workdir, workdir)), others)


def missing_secret_notes(folder: RunFolder, config: Config) -> list[Note]:
    """Warn of credentials that the run had, and that this resume has not been given."""
    if not (missing := [key for key in unsaved_keys(folder) if key not in secret_keys(config)]):
        return []
    message = (
        f"This resume goes on without the credentials in {listed(missing)}, as mpt never saves those. "
        f"If they are needed, add {missing[0]}=VALUE to the command."
    )
    return [Note(severity="warning", code="secret-missing", message=message)]


def relocation_notes(folder: RunFolder, config: Config) -> list[Note]:
    """Say that the run goes on in another place than before, and what it still takes from the old one."""
    saved = read_run_config(folder.config)
    old, was = saved.workdir, recorded_folder(folder, saved)
    if old == config.workdir:
        if (
            was is None
            or folder.path.resolve().is_relative_to(old.resolve())
            or was.resolve() == folder.path.resolve()
        ):
            return []
        message = f"The run has moved without its project, so it goes on with the files in {old}."
        return [Note(severity="info", code="run-moved", message=message)]
    message = f"The project has moved from {old}, so the run goes on with the files in {config.workdir}."
    notes = [Note(severity="info", code="project-moved", message=message)]
    paths = (Path(each.path) for each in locations(config))
    if left := [
        path for path in paths if path.is_relative_to(old) and not path.is_relative_to(config.workdir)
    ]:
        message = f"The run still reads {listed(list(dict.fromkeys(left)))}, in the project's old place."
        notes.append(Note(severity="warning", code="project-moved-in-part", message=message))
    return notes


def is_finished(folder: RunFolder, config: Config) -> bool:
    """Whether the run completed and `config` asks for no more of it."""
    last = last_event(folder.launcher_events, Launched, Ended)
    completed = isinstance(last, Ended) and last.status == "completed"
    if not completed or not (started := last_event(folder.worker_events, Started)):
        return False
    saved = read_run_config(folder.config)
    if config.train.steps is not None:
        more = config.train.steps > started.total_steps
    elif saved.train.epochs is not None:
        more = (config.train.epochs or 0) > saved.train.epochs
    else:
        more = (config.train.epochs or 0) * (started.steps_per_epoch or 0) > started.total_steps
    stopping = saved.train.early_stopping
    if more or (stopping and stopping != config.train.early_stopping):
        return False
    keys = differences(portable(saved), portable(config))
    # A file's folder may differ from one job of a scheduler to the next, but another name is another file.
    keys |= differences(*({each.key: Path(each.path).name for each in locations(c)} for c in (saved, config)))
    if changed := [key for key in keys if key.startswith(("model.", "data.train", "data.val"))]:
        raise InputError(
            f"{folder.path} holds a finished run with another {' and '.join(changed)}. "
            "To train this one, start a new run in another folder."
        )
    if edited := changed_data_files(folder, config) or changed_listed_files(folder, config):
        raise InputError(
            f"{folder.path} holds a finished run, and the files of {' and '.join(edited)} have changed since "
            "it trained. To train on them as they are now, start a new run in another folder."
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

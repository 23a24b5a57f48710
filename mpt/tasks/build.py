"""From a config to the data, the model and the objective of a training run."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.config import Config
from mpt.data.loading.order import Draws, Mixture
from mpt.data.opener import SourceOpener, fingerprint
from mpt.data.pretrained import Pretrained, find_pretrained
from mpt.data.record_set import RecordSet
from mpt.data.records.kinds import Kind
from mpt.data.records.labels import LabelIndex
from mpt.data.source import Source, Subset
from mpt.errors import InputError
from mpt.models.build import build_from_spec, refuse_merged_qlora
from mpt.models.resume import resumed_model, resumed_pretrained
from mpt.models.spec import BuiltModel, SavedModel
from mpt.runs.events import Note
from mpt.runs.units import plural
from mpt.tasks.objective import Objective
from mpt.tasks.table import choose_task, kind_of_samples, kinds_for, refuse_idle_keys
from mpt.tasks.task import Task

__all__ = ["BuiltModel", "Data", "build_data", "build_model", "build_objective"]

FEWEST_HELD_OUT = 5


@dataclass(frozen=True)
class Data:
    train: Source
    val: Source | None
    task: Task
    notes: list[Note]
    fingerprint: dict[str, Any]
    class_names: list[str] | None  # known for file sources only
    pretrained: Pretrained | None
    readings: list[Note]  # how each file source was read
    sample_weights: Draws | None


def build_data(config: Config, saved: SavedModel | None = None) -> Data:
    """Open the sources. The first records choose the task; without any, the first sample does."""
    pretrained = resumed_pretrained(config, saved) if saved else find_pretrained(config)
    labels = LabelIndex(config, pretrained.class_names if pretrained else ())
    task: Task | None = None
    kinds: set[Kind] = set()

    def task_for(kind: Kind | None, records: RecordSet | None = None) -> Task:
        return choose_task(config.model, pretrained, kind, records)(config, pretrained, labels)

    def encode(records: RecordSet) -> Source:
        nonlocal task
        if task is not None and records.kind not in (*task.kinds, "labelled"):
            raise records.refuse(
                f"these are {records.shape.layout.title}, but the task {task.name} needs {task.takes}. "
                "All sources must serve one task"
            )
        task = task or task_for(records.kind, records)
        kinds.add(records.kind)
        return task.encode(records)

    opener = SourceOpener(config, pretrained, labels, encode, kinds_for(config.model, pretrained))
    train, val = opener.train_and_val()
    if train.size is None and config.train.steps is None:
        raise InputError("data.train is a stream, which has no epochs. Set train.steps.")
    marks, weights = fingerprint(train, val), opener.sample_weights(train)
    if config.data.val_fraction and config.data.reading.copies == "together" and isinstance(val, Subset):
        marks["held_out"] = val.indices_checksum()
    if isinstance(weights, Mixture):
        marks["mixture"] = weights.counts
    elif weights is not None:
        marks["sample_weights"] = zlib.crc32((weights / weights.max()).astype(np.float16).data)
    with train.preserved():
        kind = (
            kind_of_samples(train, pretrained)
            if not task and pretrained and config.model.task == "auto"
            else None
        )
    task = task or task_for(kind)
    task.batch_size = config.train.batch_size_for(
        train.size, task.whole_batch or config.batch_loss is not None
    )
    guessed = config.model.task == "auto" and config.model.name != "gpt"
    accounts = [
        records.account(task.name, task.kinds, guessed, labels.names or ())
        for records in opener.opened.values()
    ]
    notes = [note for _, warnings in accounts for note in warnings]
    notes += [*task.notes, *labels.notes, *_idle_keys(config, task, val, kinds)]
    notes += opener.overlap_notes(train, val)
    if config.data.val_fraction and val and val.size and val.size < FEWEST_HELD_OUT:
        message = (
            f"data.val_fraction holds out only {plural(val.size, 'sample')}, so the metrics mean little."
        )
        notes.append(Note(severity="info", code="few-held-out", message=message))
    if config.model.name == "gpt" and train.in_memory and not kinds:
        train.tokens_per_sample = len(train.fetch(np.arange(1), 0)[0][0])
    readings = [said for said, _ in accounts] + opener.share_notes(train, weights)
    return Data(train, val, task, notes, marks, labels.names, pretrained, readings, weights)


def build_model(
    config: Config, data: Data, as_stored: bool = False, saved: SavedModel | None = None
) -> BuiltModel:
    with data.train.preserved(), (data.val or data.train).preserved():
        spec = data.task.model_spec([data.train] if data.val is None else [data.train, data.val])
    if saved is None:
        built = build_from_spec(config, spec, data.pretrained, as_stored)
        refuse_merged_qlora(config, built, data.pretrained)
    else:
        if saved.run is not None:
            data.task.recall(saved.run)
        at_start = data.task.needs_starting_model
        built = resumed_model(config, spec, data.pretrained, saved, as_stored, at_start)
    data.task.adapt(built)
    return built


def build_objective(config: Config, built: BuiltModel, data: Data) -> Objective:
    return Objective(config, data.task)


def _idle_keys(config: Config, task: Task, val: Source | None, kinds: set[Kind]) -> list[Note]:
    """Refuse the keys of `data` that do nothing, and warn of one that only the export uses."""
    settings = config.data
    if settings.val_collate is not None and val is None:
        raise InputError("data.val_collate does nothing without data.val or data.val_fraction.")
    if settings.chat_template is not None and config.model.hf is None:
        raise InputError("data.chat_template does nothing without model.hf.")
    if task.max_length is None and (settings.max_length is not None or settings.train_on != "assistant"):
        key = "max_length" if settings.max_length is not None else "train_on"
        raise InputError(f"data.{key} does nothing here: it applies to files of text or records only.")
    refuse_idle_keys(config, task)
    if not settings.augment and "image" not in kinds:
        raise InputError(f"data.augment does nothing for the task {task.name}. Remove it.")
    if settings.chat_template is None or "messages" in (*kinds, task.trained_on):
        return []
    message = "data.chat_template is exported, but does nothing to training: no file has records of messages."
    return [Note(severity="warning", code="idle-chat-template", message=message)]

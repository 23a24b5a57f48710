"""A run's model and task, ready to evaluate: no training data, gradient buffers or optimizer."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mpt.checkpoint.weights import load_weights
from mpt.config import Config, FileSource, Target
from mpt.data.opener import SourceOpener
from mpt.data.pretrained import Pretrained
from mpt.data.records.labels import LabelIndex
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.models.build import build_from_run, rebuild_start
from mpt.models.mapped import releasing_files
from mpt.models.migration import read_spec
from mpt.runs.events import Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import last_event
from mpt.runs.saved_config import load_saved_config
from mpt.tasks.objective import Objective
from mpt.tasks.own_model import OwnModel
from mpt.tasks.table import TASKS
from mpt.tasks.task import Task


@dataclass(frozen=True)
class Trained:
    config: Config
    model: nn.Module  # on the CPU and in eval mode. Its layers are only marked for quantizing
    task: Task
    untrained: Callable[[], nn.Module]  # builds the model that training started from

    @property
    def tokenizer(self) -> Any:
        return self.task.pretrained and self.task.pretrained.tokenizer

    @property
    def objective(self) -> Objective:
        return Objective(self.config, self.task)

    def open(
        self,
        data: Target | FileSource | None = None,
        key: str = "data.val",
        device: torch.device | str = "cpu",
    ) -> Source | None:
        """Return `data`, encoded as the run's validation data was; by default that data itself, if any.

        A task that needs the starting model's scores of the data runs that model on `device`.
        """
        settings, opener = self.config.data, _opener(self.task)
        source = None
        if (given := data or settings.val) is not None:
            source = opener.open(given, settings.val_collate or settings.collate, key)
        elif settings.val_fraction:
            source = opener.train_and_val()[1]
        for records in opener.opened.values():
            said, _ = records.account(self.task.name, self.task.kinds, guessed=False)
            self.task.notes += [said, *records.reader.notes]
        self.task.precompute(self.untrained, torch.device(device))
        return source


def load_trained(
    run_dir: Path,
    checkpoint: str = "final",
    ema: bool = False,
    data: Target | FileSource | None = None,
    config: Config | None = None,
    as_stored: bool = False,
    releases_files: bool = False,
) -> Trained:
    """Load `final`, `best`, `latest`, or a checkpoint by name or step.

    `data` is what the model will be run on. `config` takes the place of the run's own. With `as_stored`, the
    weights are only mapped, in the type of their files. `releases_files` unmaps what loading reads of them.
    """
    run = RunFolder(run_dir)
    if not run.config.is_file():
        raise InputError(f"{run_dir} is not a run folder: it has no {run.config.name}")
    config, weights = config or load_saved_config(run), load_weights(run_dir, checkpoint, ema)

    def samples() -> Source:
        opener = _opener(OwnModel(config, None, LabelIndex(config)))
        return opener.open(data or config.data.val or config.data.train, config.data.collate, "data")

    def untrained() -> nn.Module:
        assert pretrained is not None
        return rebuild_start(config, spec, pretrained, run, weights, as_stored).module

    spec = read_spec(run, config, weights, samples)
    pretrained = Pretrained.of_run(run, config) if config.model.hf else None
    labels, length = LabelIndex(config, names=spec.class_names), config.data.max_length or spec.max_length
    task = TASKS[spec.task](config, pretrained, labels, length)
    task.trained_on = spec.trained_on
    task.recall(run)
    if config.train.batch_size == "auto" and (started := last_event(run.worker_events, Started)):
        task.batch_size = started.batch_size
    with releasing_files(weights.values()) if releases_files else contextlib.nullcontext():
        model = build_from_run(config, spec, pretrained, run, weights, as_stored).module
    return Trained(config, model.eval(), task, untrained)


def _opener(task: Task) -> SourceOpener:
    return SourceOpener(task.config, task.pretrained, task.labels, task.encode, task.kinds)

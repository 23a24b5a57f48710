"""A run's model and task, ready to evaluate: no training data, gradient buffers or optimizer."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mpt.checkpoint.weights import load_weights
from mpt.config import Config, FileSource, Target
from mpt.data.opener import SourceOpener
from mpt.data.pretrained import Pretrained
from mpt.data.records.labels import LabelIndex
from mpt.data.source import Source
from mpt.errors import InputError
from mpt.models.builtin import sizes_from_data, sizes_from_weights
from mpt.models.restore import rebuild_untrained, restore_hf, restore_own
from mpt.models.spec import ModelSpec, read_origin
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config
from mpt.tasks.objective import Objective
from mpt.tasks.own_model import OwnModel
from mpt.tasks.prediction import device_of
from mpt.tasks.table import TASKS
from mpt.tasks.task import Task


@dataclass(frozen=True)
class Trained:
    config: Config
    model: nn.Module  # on the CPU, in fp32 and in eval mode
    task: Task
    untrained: Callable[[], nn.Module]  # builds the model that training started from

    @property
    def tokenizer(self) -> Any:
        return self.task.pretrained and self.task.pretrained.tokenizer

    @property
    def objective(self) -> Objective:
        return Objective(self.config, self.task)

    def open(self, data: Target | FileSource | None = None, key: str = "data.val") -> Source | None:
        """`data`, encoded as the run's validation data was; by default that data itself, if there is any."""
        settings, opener = self.config.data, _opener(self.task)
        source = None
        if (data := data or settings.val) is not None:
            source = opener.open(data, settings.val_collate or settings.collate, key)
        elif settings.val_fraction:
            source = opener.train_and_val()[1]
        for records in opener.opened.values():
            said, _ = records.account(self.task.name, self.task.kinds, guessed=False)
            self.task.notes += [said, *records.reader.notes]
        self.task.precompute(self.untrained, device_of(self.model))
        return source


def load_trained(
    run_dir: Path,
    checkpoint: str = "final",
    ema: bool = False,
    data: Target | FileSource | None = None,
    config: Config | None = None,
) -> Trained:
    """Load `final`, `best`, `latest`, or a checkpoint by name or step.

    `data` is what the model will be run on. Only a cnn of release 0.1 needs it, for the size of an image.
    `config` takes the place of the run's own.
    """
    run = RunFolder(run_dir)
    if not run.config.is_file():
        raise InputError(f"{run_dir} is not a run folder: it has no {run.config.name}")
    config, weights = config or load_saved_config(run), load_weights(run_dir, checkpoint, ema)
    spec = ModelSpec.read(run) or _derive_spec(run, config, weights, data)
    pretrained = None
    if config.model.hf is not None:
        pretrained = Pretrained.find(str(run.pretrained), None, read_origin(run)["trust_remote_code"])
    model = restore_hf(run, weights) if pretrained else restore_own(run, config, spec, weights)
    labels, length = LabelIndex(config, names=spec.class_names), config.data.max_length or spec.max_length
    task = TASKS[spec.task](config, pretrained, labels, length)
    task.trained_on = spec.trained_on
    return Trained(config, model.eval(), task, lambda: rebuild_untrained(run, config, spec))


def _opener(task: Task) -> SourceOpener:
    return SourceOpener(task.config, task.pretrained, task.labels, task.encode, task.kinds)


def _derive_spec(
    run: RunFolder, config: Config, weights: dict[str, Tensor], data: Target | FileSource | None
) -> ModelSpec:
    """The spec of a built-in model or a target, in a run that saved none."""
    name, settings = config.model.name, config.data
    sizes = sizes_from_weights(name, weights) if name else {}
    if name == "gpt":
        return ModelSpec("causal-lm", args=sizes, max_length=settings.max_length or sizes["context"])
    if name == "cnn":
        opener = _opener(OwnModel(config, None, LabelIndex(config)))
        images = opener.open(data or settings.val or settings.train, settings.collate, "data")
        sizes = sizes_from_data(config, [images], None) | sizes
    report = json.loads(run.report.read_bytes()) if run.report.is_file() else {}
    if not report.get("tokens"):  # they are counted for text alone
        return ModelSpec(OwnModel.name, args=sizes)
    final = report["final"]
    return ModelSpec(
        "causal-lm" if "val_perplexity" in final or "val_loss" not in final else "classification"
    )

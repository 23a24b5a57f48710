"""What a run keeps of its model, so that it can be built again without the training data."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from mpt.errors import InputError
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder

ORIGIN = "origin.json"


class Head(NamedTuple):
    """How transformers and peft name a kind of model."""

    auto_class: str
    peft_type: str | None
    new: bool = False  # a pretrained model is expected to lack its weights


CAUSAL_LM = Head("AutoModelForCausalLM", "CAUSAL_LM")
SEQUENCE_CLASSIFIER = Head("AutoModelForSequenceClassification", "SEQ_CLS", new=True)


@dataclass(frozen=True)
class ModelSpec:
    """All that the model and its inputs take from the data and not from the config."""

    task: str
    head: Head | None = None  # with model.hf
    args: dict[str, Any] = field(default_factory=dict)  # a built-in model's sizes, or a new head's
    class_names: list[str] | None = None
    max_length: int | None = None
    trained_on: str | None = None  # as in `Task`

    @classmethod
    def read(cls, run: RunFolder) -> "ModelSpec | None":
        """The saved spec. Runs of release 0.1 have none, but those of `model.hf` keep the same facts."""
        if run.model_spec.is_file():
            saved = json.loads(run.model_spec.read_bytes())
            return cls(**saved | {"head": saved["head"] and Head(*saved["head"])})
        if not run.pretrained.is_dir():
            return None
        if (task := read_origin(run)["task"]) == "causal-lm":
            return cls(task, CAUSAL_LM)
        labels = json.loads((run.pretrained / "config.json").read_bytes()).get("id2label", {})
        names = [labels[str(index)].removeprefix("LABEL_") for index in range(len(labels))]
        return cls(task, SEQUENCE_CLASSIFIER, class_names=names or None)


@dataclass
class BuiltModel:
    module: nn.Module
    spec: ModelSpec
    origin: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False  # its frozen weights can be had again from the hub
    adapter_only: bool = False  # model.safetensors holds the trainable weights alone
    notes: list[Note] = field(default_factory=list)
    assets: list[Any] = field(default_factory=list)  # each has save_pretrained

    def save_assets(self, run_dir: Path) -> None:
        """Write what an export or an evaluation needs beside the weights."""
        RunFolder(run_dir).model_spec.write_text(json.dumps(dataclasses.asdict(self.spec), indent=2))
        folder = RunFolder(run_dir).pretrained
        for asset in self.assets:
            asset.save_pretrained(str(folder))
        if self.assets:
            (folder / ORIGIN).write_text(json.dumps(self.origin, indent=2))


def read_origin(run: RunFolder) -> dict[str, Any]:
    if not (run.pretrained / ORIGIN).is_file():
        raise InputError(
            f"{run.path} has no model for from_pretrained: it has no {run.pretrained.name}/{ORIGIN}."
        )
    return json.loads((run.pretrained / ORIGIN).read_bytes())

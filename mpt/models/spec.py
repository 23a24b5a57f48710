"""What a run keeps of its model, so that it can be built again without the training data."""

import dataclasses
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from mpt.data.pretrained import ORIGIN
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder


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
    new_stop_token: str | None = None  # that the data teaches, and the base does not stop at

    @classmethod
    def read(cls, run: RunFolder) -> "ModelSpec | None":
        """Read a run's model.json, if it has one."""
        if not run.model_spec.is_file():
            return None
        saved = json.loads(run.model_spec.read_bytes())
        if names := saved["args"].get("id2label"):  # JSON has turned its keys into text
            saved["args"]["id2label"] = {int(index): name for index, name in names.items()}
        return cls(**saved | {"head": saved["head"] and Head(*saved["head"])})

    @property
    def generates(self) -> bool:
        return self.head is not None and self.head.peft_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM")


@dataclass(frozen=True)
class SavedModel:
    """The model of a run that is being resumed. Only the first host has the run's folder."""

    origin: dict[str, Any]
    run: RunFolder | None = None
    checkpoint: Path | None = None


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
        """Write the model's description: all that loading it again needs beside the weights."""
        RunFolder(run_dir).model_spec.write_text(json.dumps(dataclasses.asdict(self.spec), indent=2))
        folder = RunFolder(run_dir).pretrained
        shutil.rmtree(folder, ignore_errors=True)  # of an attempt that ended before its first checkpoint
        for asset in self.assets:
            asset.save_pretrained(str(folder))
        if self.assets:
            (folder / ORIGIN).write_text(json.dumps(self.origin, indent=2))

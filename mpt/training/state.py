"""What a checkpoint holds: the `state_dict` of each part of the trainer.

Random streams need no saving, since they are seeded from the step. The data cursor is the step itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mpt.checkpoint.tensors import Tensors
from mpt.checkpoint.weights import FrozenFile
from mpt.config.compare import differences
from mpt.distributed.checkpoint_reader import CheckpointReader
from mpt.engine.base import Engine
from mpt.engine.weights import extra_state
from mpt.runs.events import Note
from mpt.training.monitoring.metrics import MetricsRecorder
from mpt.training.plan import RunPlan
from mpt.training.plateau import PlateauWatcher
from mpt.training.samplers import ShareSampler

# A learning rate that moves by more than this at a resume is worth a warning.
LR_JUMP = 0.05


@dataclass
class TrainingState:
    """All workers call it alike."""

    identity: dict[str, Any]
    model_origin: dict[str, Any]
    frozen_sha256: str | None
    model: nn.Module
    plan: RunPlan
    engine: Engine
    sampler: ShareSampler
    metrics: MetricsRecorder
    plateau: PlateauWatcher
    owes_validation: bool = False  # a stop cut short the validation of the step that was restored
    val_changes: int = 0  # how many resumes have brought other validation data

    @property
    def frozen_file(self) -> FrozenFile:
        return FrozenFile(self.frozen_sha256, is_apart=self.model_origin["adapter_only"])

    def capture(self, step: int, validated: bool) -> tuple[dict[str, Tensors], dict[str, Any]]:
        """A checkpoint's tensor files, and its JSON state."""
        engine = self.engine.state_dict()
        for saved, own, requested in zip(
            engine.values["workers"], self.plan.workers, self.plan.requested, strict=True
        ):
            saved |= {"hardware": own.hardware, "requested": requested, "precision": own.precision}
        return engine.files, {
            "step": step,
            "validated": validated,
            "channels_last": self.plan.channels_last,
            "lr": self.engine.learning_rate(max(0, step - 1)),
            "planner": self.sampler.state_dict(),
            "totals": self.metrics.state_dict(),
            "plateau": self.plateau.state_dict(),
            "val_changes": self.val_changes,
            "extra_state": extra_state(self.model),
            "identity": self.identity,
            "model_origin": self.model_origin,
            "frozen_sha256": self.frozen_sha256,
            **engine.values,
        }

    def restore(self, checkpoint: CheckpointReader) -> list[Note]:
        """Resume on any hardware."""
        saved = checkpoint.state
        self.owes_validation = not saved["validated"]
        changed = differences(saved["identity"]["config"], self.identity["config"])
        self.engine.load_state_dict(checkpoint, reset_scale="precision.scaler.initial_scale" in changed)
        self.metrics.load_state_dict(saved["totals"])
        other_val = validates_on_other_data(saved["identity"], self.identity)
        self.val_changes = saved.get("val_changes", 0) + other_val
        self.plateau.load_state_dict(saved.get("plateau", {}), same_data=not other_val)
        same_workers = [w["hardware"] for w in saved["workers"]] == [w.hardware for w in self.plan.workers]
        if same_workers and not any(
            k.startswith(("distributed.policy", "distributed.el_che")) for k in changed
        ):
            self.sampler.load_state_dict(saved["planner"])
        before, now = saved["lr"], self.engine.learning_rate(max(0, saved["step"] - 1))
        if abs(now - before) <= LR_JUMP * max(now, before):
            return []
        message = f"The learning rate jumps from {before:.3g} to {now:.3g} at this resume."
        return [Note(severity="warning", code="lr-jump", message=message, step=saved["step"])]


def validates_on_other_data(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Return whether two identities both have validation data, and so unlike that scores do not compare."""
    before, after = ([each["data"][key] for key in ("val_samples", "val_content")] for each in (then, now))
    return any(a is not None and b is not None and a != b for a, b in zip(before, after, strict=True))

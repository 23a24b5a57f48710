"""One training job, described so that mpt and the plain loop both run the same thing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOSS_SCALE = 1024.0  # low enough that neither loop skips a step
BATCHES_AN_EPOCH = 8
_BATCH_SIZES = {"llama": 8, "half_frozen_llama": 8, "resnet": 64}  # for each worker


@dataclass(frozen=True)
class Recipe:
    model: str  # a function of workloads.py
    precision: str
    devices: tuple[str, ...]  # a worker on each
    batch_size: int
    small: bool

    @classmethod
    def of(cls, model: str, precision: str, devices: tuple[str, ...], small: bool) -> "Recipe":
        return cls(model, precision, devices, _BATCH_SIZES[model] * len(set(devices)), small)

    @property
    def steps(self) -> int:
        return 12 if self.small else 40

    @property
    def samples(self) -> int:
        return BATCHES_AN_EPOCH * self.batch_size

    @property
    def lr(self) -> float:
        return 1e-2 if self.small else 1e-4

    def mpt_config(self) -> dict[str, Any]:
        target = f"{Path(__file__).with_name('workloads.py')}:{self.model}"
        data = {"target": f"{target}_data", "args": {"small": self.small, "samples": self.samples}}
        return {
            "model": {"target": target, "args": {"small": self.small}},
            "data": {"train": data, "shuffle": False},
            "optimizer": {"name": "adamw", "lr": self.lr},
            "train": {"steps": self.steps, "batch_size": self.batch_size, "channels_last": False},
            "precision": {"mode": self.precision, "scaler": {"initial_scale": LOSS_SCALE}},
            "distributed": {"workers": list(self.devices), "timeout": "45s"},
        }


@dataclass(frozen=True)
class Trained:
    """What a run of a recipe measured."""

    losses: list[float]
    seconds: list[float]  # at the end of each step
    peak_bytes: int  # the highest among the workers

    @property
    def steps_per_second(self) -> float:
        """Over the last three quarters of the steps, after the warm-up."""
        first = len(self.seconds) // 4
        return (len(self.seconds) - 1 - first) / (self.seconds[-1] - self.seconds[first])

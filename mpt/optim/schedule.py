"""The learning rate's multiplier, as a function of the run's progress."""

import math
from collections.abc import Callable
from typing import Any

from mpt.config import Config, Target
from mpt.config.optimizer import ScheduleConfig
from mpt.config.targets import load_target
from mpt.config.train import Best
from mpt.errors import InputError
from mpt.optim.patience import Patience

Schedule = Callable[[int], float]

WSD_DECAY_SHARE = 0.2
PLATEAU_THRESHOLD = 1e-4  # torch's: a smaller relative gain is no improvement
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: 0.5 * (1 + math.cos(math.pi * done)),
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - done,
}


class ReduceOnPlateau:
    """A schedule that follows the rule of torch's `ReduceLROnPlateau`, after any warm-up."""

    def __init__(self, section: ScheduleConfig, best: Best, warmup: int) -> None:
        self.scale = 1.0
        self._section, self._warmup = section, warmup
        self._patience = Patience(best, threshold=PLATEAU_THRESHOLD)

    def __call__(self, step: int) -> float:
        return self.scale * min(1.0, (step + 1) / max(1, self._warmup))

    def observe(self, step: int, value: float) -> bool:
        """Take a validation's metric, and return whether the learning rate fell."""
        self._patience.observe(step, value)
        if self._patience.misses <= self._section.patience:
            return False
        self._patience.misses = 0
        before, self.scale = self.scale, max(self.scale * self._section.factor, self._section.min_lr_ratio)
        return self.scale < before

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, **self._patience.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self._patience.load_state_dict(state)


def build_schedule(config: Config, steps_per_epoch: int | None, total_steps: int) -> Schedule:
    """The multiplier for batch `step`, counted from 0. Warm-up reaches 1 at its last step."""
    section = config.schedule
    warmup = section.warmup.steps(steps_per_epoch, total_steps) if section.warmup else 0
    if warmup is None:
        raise InputError("schedule.warmup: a stream has no epochs; give steps or a share of the run")
    if section.target:
        own = load_target(Target(target=section.target, args=section.args), "schedule")
        return lambda step: float(own(step, total_steps)) * min(1.0, (step + 1) / max(1, warmup))
    if section.name == "plateau":
        assert config.checkpoint.best
        return ReduceOnPlateau(section, config.checkpoint.best, warmup)
    decay = _DECAYS[section.name or "constant"]
    start = max(warmup, round(total_steps * (1 - WSD_DECAY_SHARE))) if section.name == "wsd" else warmup
    floor = section.min_lr_ratio

    def multiplier(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return floor + (1 - floor) * decay(max(0, step - start) / max(1, total_steps - start))

    return multiplier

"""The learning rate's multiplier, as a function of the run's progress."""

import math
from collections.abc import Callable

from mpt.config import Config, Target
from mpt.config.targets import load_target
from mpt.errors import InputError

Schedule = Callable[[int], float]

WSD_DECAY_SHARE = 0.2
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: 0.5 * (1 + math.cos(math.pi * done)),
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - done,
}


def build_schedule(config: Config, steps_per_epoch: int | None, total_steps: int) -> Schedule:
    """The multiplier for batch `step`, counted from 0. Warm-up reaches 1 at its last step."""
    section = config.schedule
    warmup = section.warmup.steps(steps_per_epoch, total_steps) if section.warmup else 0
    if warmup is None:
        raise InputError("schedule.warmup: a stream has no epochs; give steps or a share of the run")
    if section.target:
        own = load_target(Target(target=section.target, args=section.args), "schedule")
        return lambda step: float(own(step, total_steps)) * min(1.0, (step + 1) / max(1, warmup))
    decay = _DECAYS[section.name or "constant"]
    start = max(warmup, round(total_steps * (1 - WSD_DECAY_SHARE))) if section.name == "wsd" else warmup
    floor = section.min_lr_ratio

    def multiplier(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return floor + (1 - floor) * decay(max(0, step - start) / max(1, total_steps - start))

    return multiplier

"""How the loss scale moves: arithmetic on the outcome of each step, with no tensors.

Under `dynamic`, an overflow multiplies the scale by `backoff_factor`, or by its square once overflows
persist, and `growth_interval` clean steps multiply it by `growth_factor`. `auto` also backs off when the
largest scaled gradient passes a quarter of fp16's maximum, and does not grow the scale to that point.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

FP16_MAX = 65504.0
STRATEGIES = ("fixed", "dynamic", "auto")

# `auto` keeps the largest scaled gradient under a ceiling. Activation gradients, which it cannot
# see, may overflow first; so an overflow lowers the ceiling, and each growth withheld raises it a little.
_HIGHEST_CEILING = FP16_MAX / 4
_LOWEST_CEILING = FP16_MAX / 256
_CEILING_RECOVERY = 1.02
_PEAK_DECAY = 0.99


@dataclass
class ScalerStatistics:
    loss_scale: float
    total_steps: int = 0
    overflow_steps: int = 0
    steps_since_increase: int = 0  # clean steps towards the next growth
    num_scale_increases: int = 0
    num_scale_decreases: int = 0
    consecutive_overflows: int = 0


class ScaleRule:
    """The loss scale and its statistics. `LossScaler` adds the work on tensors."""

    def __init__(
        self,
        *,
        strategy: str = "dynamic",
        initial_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 16777216.0,
        max_consecutive_overflows: int = 5,
    ) -> None:
        rules = {
            f"strategy must be fixed, dynamic or auto, not {strategy!r}": strategy in STRATEGIES,
            f"0 < min_scale <= initial_scale <= max_scale < inf must hold, but they are {min_scale}, "
            f"{initial_scale} and {max_scale}": 0 < min_scale <= initial_scale <= max_scale < math.inf,
            f"growth_factor must be above 1, not {growth_factor}": growth_factor > 1,
            f"backoff_factor must be between 0 and 1, not {backoff_factor}": 0 < backoff_factor < 1,
            f"growth_interval must be at least 1, not {growth_interval}": growth_interval >= 1,
            f"max_consecutive_overflows must be at least 1, not {max_consecutive_overflows}": (
                max_consecutive_overflows >= 1
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError("; ".join(broken))
        self.strategy = strategy
        self.initial_scale = float(initial_scale)
        self.growth_factor = float(growth_factor)
        self.backoff_factor = float(backoff_factor)
        self.growth_interval = growth_interval
        self.min_scale = float(min_scale)
        self.max_scale = float(max_scale)
        self.max_consecutive_overflows = max_consecutive_overflows
        self.reset()

    def reset(self) -> None:
        """Go back to the initial scale, with all counts at 0."""
        self._now = ScalerStatistics(self.initial_scale)
        self._recent_peak = 0.0  # unscaled, so that it outlives a change of scale
        self._ceiling = _HIGHEST_CEILING

    @property
    def loss_scale(self) -> float:
        return self._now.loss_scale

    @property
    def statistics(self) -> ScalerStatistics:
        return replace(self._now)

    @property
    def watches_peak(self) -> bool:
        """Whether `record` has a use for `peak`."""
        return self.strategy == "auto"

    def record(self, overflow: bool, peak: float | None = None) -> None:
        """Count one step and move the scale. `peak` is the largest scaled gradient's magnitude."""
        self._now.total_steps += 1
        if overflow:
            factor = self._after_overflow()
        else:
            factor = self._after_clean_step(peak if self.watches_peak else None)
        if factor != 1 and self.strategy != "fixed":
            self._move_to(self.loss_scale * factor)

    def _after_overflow(self) -> float:
        now = self._now
        now.overflow_steps += 1
        now.consecutive_overflows += 1
        now.steps_since_increase = 0
        if now.consecutive_overflows == 1 and self._recent_peak:
            safe = self._recent_peak * now.loss_scale / 2
            self._ceiling = max(_LOWEST_CEILING, min(self._ceiling, safe))
        persistent = now.consecutive_overflows >= self.max_consecutive_overflows
        return self.backoff_factor ** (2 if persistent else 1)

    def _after_clean_step(self, peak: float | None) -> float:
        now = self._now
        now.consecutive_overflows = 0
        now.steps_since_increase += 1
        if peak is not None and math.isfinite(peak):
            self._recent_peak = max(peak / now.loss_scale, self._recent_peak * _PEAK_DECAY)
            if peak > _HIGHEST_CEILING:
                now.steps_since_increase = 0
                return self.backoff_factor
        if self.strategy == "fixed" or now.steps_since_increase < self.growth_interval:
            return 1.0
        now.steps_since_increase = 0
        if peak is not None and self._recent_peak * now.loss_scale * self.growth_factor > self._ceiling:
            self._ceiling = min(_HIGHEST_CEILING, self._ceiling * _CEILING_RECOVERY)
            return 1.0
        return self.growth_factor

    def _bounded(self, scale: float) -> float:
        return min(max(float(scale), self.min_scale), self.max_scale)

    def _move_to(self, scale: float) -> None:
        now, scale = self._now, self._bounded(scale)
        now.num_scale_increases += scale > now.loss_scale
        now.num_scale_decreases += scale < now.loss_scale
        now.loss_scale = scale

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers: `torch.amp.GradScaler`'s five keys, and the rest of the state beside them."""
        counts = asdict(self._now)
        return {
            "scale": counts.pop("loss_scale"),
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": counts.pop("steps_since_increase"),
            **counts,
            "recent_peak": self._recent_peak,
            "ceiling": self._ceiling,
        }

    def load_state_dict(self, state: dict[str, Any], *, keep_settings: bool = False) -> None:
        """Load this class's state or a `GradScaler`'s. The scale is held to this scaler's bounds.

        With `keep_settings`, the factors, the interval and a fixed scale stay as constructed.
        """
        if not state.get("scale", 0) > 0:
            raise ValueError("this state has no loss scale; was it saved by a disabled scaler?")
        counts = {each.name: state[each.name] for each in fields(ScalerStatistics) if each.name in state}
        scale = self.initial_scale if keep_settings and self.strategy == "fixed" else state["scale"]
        counts.update(loss_scale=self._bounded(scale), steps_since_increase=int(state["_growth_tracker"]))
        self._now = ScalerStatistics(**counts)
        self._recent_peak = state.get("recent_peak", 0.0)
        self._ceiling = state.get("ceiling", _HIGHEST_CEILING)
        if not keep_settings:
            self.growth_factor = state["growth_factor"]
            self.backoff_factor = state["backoff_factor"]
            self.growth_interval = state["growth_interval"]

"""Loss scaling for fp16, with the calls of `torch.amp.GradScaler`."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from mpt.precision.gradients import clip_by_global_norm, clip_by_value, global_norm, largest_magnitude
from mpt.precision.scale_rule import ScaleRule

Losses = TypeVar("Losses")


@dataclass(frozen=True)
class StepResult:
    """One step. `loss_scale` is the scale that it ran at; `grad_norm` is unscaled and unclipped."""

    scaled_loss: float
    unscaled_loss: float
    overflow_detected: bool
    step_skipped: bool
    loss_scale: float
    grad_norm: float


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


class LossScaler(ScaleRule):
    """Call `scale`, `unscale_`, `step` and `update` as on a `GradScaler`, or `minimize` for all four.

    The keyword arguments are the keys of the config's `precision.scaler`, and `enabled`.
    A disabled scaler changes nothing and skips nothing.
    """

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
        enabled: bool = True,
    ) -> None:
        super().__init__(
            strategy=strategy,
            initial_scale=initial_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            min_scale=min_scale,
            max_scale=max_scale,
            max_consecutive_overflows=max_consecutive_overflows,
        )
        self._enabled = enabled

    def reset(self) -> None:
        super().reset()
        self._peaks: dict[Optimizer, float] = {}  # of each optimizer unscaled since the last update
        self._stepped: set[Optimizer] = set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self.loss_scale if self._enabled else 1.0

    def scale(self, outputs: Losses) -> Losses:
        """Multiply a loss, or each in a list or tuple, by the scale. A half loss comes back as fp32."""
        if not self._enabled:
            return outputs
        return tree_map_only(
            Tensor,
            lambda loss: loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale,
            outputs,
        )

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, in place. Call it before clipping."""
        if not self._enabled:
            return
        if optimizer in self._peaks:
            raise RuntimeError("this optimizer's gradients were already unscaled; call update() first")
        gradients = _gradients(optimizer)
        if any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError("unscaling would flush fp16 gradients to zero; give the optimizer fp32 weights")
        self._peaks[optimizer] = largest_magnitude(gradients)
        if gradients:
            torch._foreach_mul_(gradients, 1 / self.loss_scale)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, then step the optimizer unless a gradient is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("a closure cannot be used with loss scaling")
        if optimizer in self._stepped:
            raise RuntimeError("this optimizer has already stepped; call update() first")
        if optimizer not in self._peaks:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        return optimizer.step(*args, **kwargs) if math.isfinite(self._peaks[optimizer]) else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the step: move the scale by the strategy's rule, or to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._move_to(float(new_scale))
        elif not self._peaks:
            raise RuntimeError("update() needs a step() or an unscale_() before it")
        else:
            self.record(not all(map(math.isfinite, self._peaks.values())), max(self._peaks.values()))
        self._peaks.clear()
        self._stepped.clear()

    def minimize(
        self,
        loss: Tensor,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        clip_value: float | None = None,
    ) -> StepResult:
        """One whole step: scale, backward, unscale, check, clip, step, update, and clear the gradients."""
        scale = self.get_scale()
        self.scale(loss).backward()
        self.unscale_(optimizer)
        gradients = _gradients(optimizer)
        norm = global_norm(gradients)
        overflow = not math.isfinite(self._peaks.get(optimizer, norm))
        if not overflow and max_grad_norm is not None:
            clip_by_global_norm(gradients, max_grad_norm)
        if not overflow and clip_value is not None:
            clip_by_value(gradients, clip_value)
        self.step(optimizer)
        self.update()
        optimizer.zero_grad()
        value = loss.item()
        return StepResult(value * scale, value, overflow, overflow and self._enabled, scale, norm)

    def load_state_dict(self, state: dict[str, Any], *, keep_settings: bool = False) -> None:
        if self._enabled:
            super().load_state_dict(state, keep_settings=keep_settings)

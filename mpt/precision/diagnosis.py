"""Puts a fault into words, and finds a config line that cures it by trying that line on the batch."""

import glob
import json
import math
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpt.devices.local import device_for
from mpt.precision.gradients import has_non_finite
from mpt.precision.mode import Precision
from mpt.precision.modules import trying_fp32
from mpt.precision.origin import Origin, find_origin
from mpt.precision.ranges import FLUSH_LIMIT, Range
from mpt.precision.replay import Forward, ReplayablePass, fp32_weights, preserved, stays_finite
from mpt.precision.scale_rule import FP16_MAX
from mpt.runs.events import Note
from mpt.runs.units import listed

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

_MOST_FP32_MODULES = 6
_HARMFUL_LOSS = 0.1  # of a gradient's magnitude. By count, a healthy softmax flushes most of its values


def _place(origin: Origin) -> str:
    named = {None: "the loss", "": "the model's own forward"}.get(origin.module, f'module "{origin.module}"')
    op = "a cast to half" if origin.op == "to_copy" or origin.op.startswith("ToCopy") else origin.op
    return f"{named} ({op}, at {origin.line})" if origin.line else f"{named} ({op})"


def _batch_leaves(batch: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return [each for each in leaves if isinstance(each, Tensor) and each.is_floating_point()]


def bad_samples(replay: ReplayablePass) -> list[int]:
    """The dataset indices of samples that hold a NaN, or failing that an infinity, which may be a mask."""
    count = len(replay.indices)
    spoilt = [each for each in _batch_leaves(replay.batch) if has_non_finite(each)]
    for test in (torch.isnan, torch.isinf):
        rows: set[int] = set()
        for found in (test(each.to_dense()) for each in spoilt):
            if found.ndim and len(found) == count:
                rows.update(found.reshape(count, -1).any(1).nonzero().flatten().tolist())
            elif found.any():
                rows.update(range(count))
        if rows:
            return sorted(int(replay.indices[row]) for row in rows)
    return []


def bad_samples_note(samples: list[int]) -> Note:
    subject = f"sample {samples[0]} holds" if len(samples) == 1 else f"samples {listed(samples)} hold"
    message = f"The input is bad: training {subject} NaN or infinity. No setting helps; repair the data."
    return Note(severity="warning", code="bad-input", message=message)


@dataclass(frozen=True)
class Diagnosis:
    """What is known about one worker. `mode_key` is the config key that sets its precision."""

    model: nn.Module
    precision: Precision
    config: "PrecisionConfig"
    mode_key: str

    @property
    def lowest_scale(self) -> float:
        return self.config.scaler.min_scale if self.precision.name == "fp16" else 1.0

    def _in(self, name: str) -> Precision:
        return Precision(name, self.precision.device, self.precision.fp32_ops)

    @property
    def _wider(self) -> str:
        """The cheapest precision with fp32's range that this device can run."""
        device = device_for(self.precision.device)
        usable = device.is_native(torch.bfloat16) or device.emulates(torch.bfloat16)
        return "bf16" if usable and self.precision.name == "fp16" else "fp32"

    def fixed_scale_note(self, forward: Forward, scale: float) -> Note | None:
        """For an overflow that a lower scale cures, under a scale that cannot move."""
        origin = find_origin(self.model, forward, self.precision, scale)
        if origin is None:
            return None
        return Note(
            severity="warning",
            code="scale-too-high",
            message=f"At the fixed loss scale of {scale:g}, the gradient of {_place(origin)} overflows fp16 "
            "in the backward pass. A lower scale holds it.",
            fix="precision.scaler.strategy=dynamic",
        )

    def fault_note(self, replay: ReplayablePass, origin: Origin) -> Note:
        """For a pass that no loss scale makes finite."""
        if self.precision.name != "fp32":
            in_fp32 = find_origin(self.model, replay.forward, self._in("fp32"), 1.0)
            if in_fp32 is None:
                return self._precision_note(replay.forward, origin)
            origin = in_fp32
        if origin.given and (samples := bad_samples(replay)):
            return bad_samples_note(samples)
        if weights := [name for name, each in self.model.named_parameters() if has_non_finite(each)]:
            message = f"These weights are not finite: {listed(weights)}. Check their start, or lower the lr."
            return Note(severity="warning", code="bad-weights", message=message)
        return Note(
            severity="warning",
            code="non-finite",
            message=f"NaN or infinity first appears in the {'backward' if origin.backward else 'forward'} "
            f"pass, in {_place(origin)}, on a batch with samples {listed([*map(int, replay.indices)])}. "
            "It does so in fp32, so neither a precision nor a loss scale helps. Look for a log, root or "
            "division at zero, or a learning rate so high that the values explode.",
        )

    def _precision_note(self, forward: Forward, origin: Origin) -> Note:
        name = self.precision.name
        limit = f"fp16's range (up to {FP16_MAX:g})" if name == "fp16" else "what bf16 can hold"
        if origin.backward:
            code, message = "backward-overflow", f"The gradient of {_place(origin)} leaves {limit}"
            message += " in the backward pass"
            message += f", even at the lowest loss scale, {self.lowest_scale:g}." if name == "fp16" else "."
        else:
            code, message = "forward-overflow", f"A value in {_place(origin)} leaves {limit}"
            message += " in the forward pass."
            message += " A lower loss scale cannot help: it only scales gradients." if name == "fp16" else ""
        wider = self._wider
        if wider == "bf16":
            with preserved(self.model, self.precision.device), fp32_weights(self.model):
                wider = "bf16" if stays_finite(self.model, forward, self._in("bf16")) else "fp32"
        fix = f"{self.mode_key}={wider}"
        if modules := self._curing_modules(forward, origin):
            message += (
                f" The batch is finite with {listed(modules)} in precision.fp32_modules, or with {fix}."
            )
            globs = [*self.config.fp32_modules, *map(glob.escape, modules)]
            fix = shlex.quote(f"precision.fp32_modules={json.dumps(globs, separators=(',', ':'))}")
            if self.config.scaler.strategy == "fixed" and name == "fp16":
                fix += " precision.scaler.strategy=dynamic"
        else:
            message += f" The batch is finite in {wider}; a few precision.fp32_modules are not enough."
        return Note(severity="warning", code=code, message=message, fix=fix)

    def _curing_modules(self, forward: Forward, origin: Origin) -> list[str]:
        """A large value overflows again wherever it next meets half, so follow it until it stops."""
        names: list[str] = []
        while len(names) < _MOST_FP32_MODULES:
            # Where the place is fp32 already, the half tensor that it was handed is to blame.
            suspects = [origin.module, *reversed(origin.before)]
            fresh = [each for each in suspects if each and not _covered(each, names)]
            if not fresh:
                break
            names = [*(each for each in names if not _covered(each, fresh[:1])), fresh[0]]
            with preserved(self.model, self.precision.device), trying_fp32(self.model, names):
                remaining = find_origin(self.model, forward, self.precision, self.lowest_scale)
            if remaining is None:
                return names
            origin = remaining
        return []

    def underflow_note(self, ranges: list[Range], scale: float) -> Note | None:
        harmed = sorted(
            (each for each in ranges if each.lost > _HARMFUL_LOSS), key=lambda each: -each.flushed
        )
        if not harmed:
            return None
        shares = listed([f'{each.flushed:.0%} in "{each.module}"' for each in harmed], most=5)
        message = f"At a loss scale of {scale:g}, fp16 flushes gradient values to zero (underflow): {shares}."
        room = FP16_MAX / 8 / max(each.gradient_max for each in ranges)
        growth = 2.0 ** min(math.floor(math.log2(room)), 64)
        if min(each.gradient_mean for each in harmed) * growth < 64 * FLUSH_LIMIT:
            message += " The model's gradients span more than any one scale can fit into fp16."
            fix = f"{self.mode_key}={self._wider}"
        else:
            better = int(max(scale * growth, 1))
            message += f" A scale of {better} keeps them."
            fix = f"precision.scaler.strategy=auto precision.scaler.initial_scale={better}"
            fix += f" precision.scaler.max_scale={better}" if better > self.config.scaler.max_scale else ""
        return Note(severity="warning", code="underflow", message=message, fix=fix)

    def headroom_note(self, ranges: list[Range]) -> Note | None:
        top = max(ranges, key=lambda each: each.activation_max)
        if not FP16_MAX / 4 < top.activation_max <= FP16_MAX:
            return None
        return Note(
            severity="info",
            code="little-headroom",
            message=f'The output of module "{top.module}" reaches {top.activation_max:.0f}, and fp16 ends at '
            f"{FP16_MAX:g}. If it grows further, no loss scale can help.",
            fix=f"{self.mode_key}={self._wider}",
        )


def _covered(name: str, modules: list[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)

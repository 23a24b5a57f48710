"""Choosing a worker's precision and memory layout by measuring its own model on its own batch."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from mpt.cache import recall, remember
from mpt.devices.advice import WORTHWHILE
from mpt.devices.local import DTYPES, NO_CUDNN_ENGINE, describe, is_out_of_memory, tf32_allowed
from mpt.precision.autocast import is_native
from mpt.precision.compare import PassResult, agreement, pass_result, settled_result, time_pass
from mpt.precision.layout import convolution_weights, trying_channels_last
from mpt.precision.mode import Precision
from mpt.precision.placement import FrozenWeights
from mpt.precision.replay import Forward
from mpt.runs.events import Note

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

CLEAR_MARGIN = 1.1  # a smaller gain may be noise, and is not worth the rounding
MIN_COSINE = 0.98
MIN_MODULE_COSINE = 0.5
_FP32_TOO_LARGE = "fp32 does not fit in memory"


@dataclass(frozen=True)
class Choice:
    precision: Precision
    reason: str
    pass_seconds: dict[str, float] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


def _cache_key(model: nn.Module, precision: Precision, batch_key: object) -> list[object]:
    return [
        torch.__version__,
        describe(precision.device).name,
        torch.get_num_threads(),
        torch.backends.cuda.matmul.fp32_precision,
        [(type(module).__name__, "forward" in vars(module)) for module in model.modules()],
        [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in model.parameters()],
        precision.name,
        sorted(precision.fp32_ops),
        batch_key,
    ]


def _pass_seconds(model: nn.Module, forward: Forward, precision: Precision, batch_key: object) -> float:
    key = _cache_key(model, precision, batch_key)
    seconds = recall("precision", key)
    if not isinstance(seconds, float):
        seconds = time_pass(model, forward, precision)
        remember("precision", key, seconds)
    return seconds


def _failure(error: Exception) -> str:
    if NO_CUDNN_ENGINE in str(error):
        return "cuDNN ran out of memory, or has no kernel for it"
    if is_out_of_memory(error):
        return "it ran out of memory"
    return f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def rank_candidates(seconds: dict[str, float]) -> list[str]:
    """The half precisions that clearly beat fp32, best first. bf16 needs no scaler, so it wins a near tie."""
    halves = [name for name in seconds if name != "fp32"]
    faster = [name for name in halves if seconds[name] * CLEAR_MARGIN <= seconds.get("fp32", float("inf"))]
    return sorted(faster, key=lambda name: seconds[name] * (CLEAR_MARGIN if name == "fp16" else 1))


def _objection(reference: PassResult | None, result: PassResult) -> str | None:
    if reference is not None and not reference.finite:
        return "the first batch is not finite even in fp32, so its gradients could not be checked"
    if not result.finite:
        return "its loss or gradients are not finite"
    if reference is None:
        return None
    found = agreement(reference, result)
    if not found.modules or found.cosine is None:
        return None
    module, worst = found.modules[0]
    if found.cosine >= MIN_COSINE and worst >= MIN_MODULE_COSINE:
        return None
    return f"its gradients disagree with fp32's (cosine {found.cosine:.3f}; {worst:.3f} in {module})"


@dataclass(frozen=True)
class _Chooser:
    model: nn.Module
    forward: Forward
    device: torch.device
    config: "PrecisionConfig"
    batch_key: object
    frozen: FrozenWeights | None
    fitting: Collection[str]

    def auto(self) -> Choice:
        halves = [n for n in ("bf16", "fp16") if is_native(self.device, DTYPES[n]) and n in self.fitting]
        stored = self.frozen.base_precision if self.frozen else None
        if stored and stored in halves and self._objection(stored, None) is None:
            return Choice(self._precision(stored), f"the frozen weights are stored in {stored}")
        if halves:
            return self._fastest_safe(halves)
        if "fp32" in self.fitting:
            return Choice(self._precision("fp32"), "no half-precision hardware")
        return Choice(self._precision("fp16" if stored == "fp16" else "bf16"), _FP32_TOO_LARGE)

    def obey(self, name: str, mode_key: str) -> Choice:
        precision = self._precision(name)
        if is_native(self.device, precision.dtype):
            return Choice(precision, "as configured")
        seconds: dict[str, float] = {}
        # A frozen base is not widened just to put a figure in a warning.
        if "fp32" in self.fitting and not (self.frozen and self.frozen.base_precision):
            try:
                seconds = {each: self._seconds(each) for each in ("fp32", name)}
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        slowdown = seconds[name] / seconds["fp32"] if seconds else None
        return Choice(
            precision, "as configured", seconds, self._emulation_notes(precision, slowdown, mode_key)
        )

    def _emulation_notes(self, precision: Precision, slowdown: float | None, mode_key: str) -> list[Note]:
        lack = f"{describe(self.device).name} has no fast {precision.name} arithmetic, so it is emulated"
        if slowdown is None:
            return [Note(severity="info", code="emulated-precision", message=f"{lack}; fp32 may be faster.")]
        if slowdown >= WORTHWHILE:
            message = f"{lack}: a pass takes {slowdown:.1f}× as long as in fp32."
            return [Note(severity="warning", code="slow-precision", message=message, fix=f"{mode_key}=fp32")]
        message = f"{lack}: it rounds as {precision.name} does, at about the speed of fp32."
        return (
            [Note(severity="info", code="emulated-precision", message=message)] if precision.emulated else []
        )

    def _fastest_safe(self, halves: list[str]) -> Choice:
        seconds: dict[str, float] = {}
        rejected = {} if "fp32" in self.fitting else {"fp32": "its weights do not fit in memory"}
        reference = None
        for name in (name for name in ("fp32", *halves) if name not in rejected):
            try:
                seconds[name] = self._seconds(name)
                if name == "fp32":
                    # Unlike speed, agreement depends on the weights and the data, so it is never cached.
                    reference = pass_result(self.model, self.forward, self._precision(name))
            except Exception as error:
                if name == "fp32" and not is_out_of_memory(error):
                    raise
                seconds.pop(name, None)
                rejected[name] = _failure(error)

        chosen = "fp32" if "fp32" in self.fitting and seconds else halves[0]
        for name in rank_candidates(seconds):
            if (objection := self._objection(name, reference)) is None:
                chosen = name
                break
            rejected[name] = objection

        if not seconds:
            reason = "no precision fits the batch, and this one needs the least memory"
        elif chosen == "fp32":
            reason = "no half precision is both clearly faster and safe"
        elif "fp32" in seconds:
            reason = f"{seconds['fp32'] / seconds[chosen]:.1f}× as fast as fp32, and its gradients agree"
        else:
            reason = _FP32_TOO_LARGE
        notes = [
            Note(
                severity="info",
                code="precision-rejected",
                message=f"Choosing a precision, mpt took {chosen} and rejected {name}: {why}.",
            )
            for name, why in rejected.items()
            if name != chosen
        ]
        return Choice(self._precision(chosen), reason, seconds, notes)

    def _precision(self, name: str) -> Precision:
        return Precision(name, self.device, self.config.fp32_ops)

    def _prepared(self, name: str) -> Precision:
        """The precision, with the frozen weights held in it as they would be in training."""
        if self.frozen:
            self.frozen.place(name)
        return self._precision(name)

    def _seconds(self, name: str) -> float:
        return _pass_seconds(self.model, self.forward, self._prepared(name), self.batch_key)

    def _objection(self, name: str, reference: PassResult | None) -> str | None:
        try:
            result = settled_result(self.model, self.forward, self._prepared(name), self.config)
        except Exception as error:
            return _failure(error)
        return _objection(reference, result)


def choose_precision(
    requested: str,
    model: nn.Module,
    forward: Forward,
    device: torch.device,
    config: "PrecisionConfig",
    batch_key: object,
    mode_key: str = "precision.mode",
    *,
    frozen: FrozenWeights | None = None,
    fitting: Collection[str] = DTYPES,
) -> Choice:
    """Obey a named precision, with a warning if it is slow. For `auto`, take the fastest safe one.

    `mode_key` is the config key that asked for it. Only the precisions in `fitting`, those in which the
    weights fit the device, are tried, and `frozen` is left in the last one tried.
    """
    chooser = _Chooser(model, forward, device, config, batch_key, frozen, fitting)
    return chooser.auto() if requested == "auto" else chooser.obey(requested, mode_key)


def tf32_notes(model: nn.Module, forward: Forward, precision: Precision, batch_key: object) -> list[Note]:
    """Say what leaving TF32 off costs fp32 convolutions, if that is much. Plain torch has it on for them."""
    device = precision.device
    if precision.name != "fp32" or not describe(device).native_tf32 or not convolution_weights(model):
        return []
    try:
        without = _pass_seconds(model, forward, precision, batch_key)
        with tf32_allowed(True):
            gain = without / _pass_seconds(model, forward, precision, batch_key)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return []
    message = (
        f"With TF32, a pass would be {gain:.1f}× as fast. mpt leaves it off, as it rounds inputs to 10 bits; "
        "plain torch has it on for convolutions."
    )
    note = Note(severity="info", code="tf32-off", message=message, fix="precision.tf32=true")
    return [note] if gain >= WORTHWHILE else []


def measure_channels_last(
    model: nn.Module, forward: Forward, precision: Precision, batch_key: object
) -> tuple[float, float] | None:
    """Seconds a pass as the model is, and in channels_last. None if that is pointless or unsafe."""
    if not convolution_weights(model):
        return None
    try:
        # Safety depends on the model's code, which no cache key can see, so it is checked every time.
        reference = pass_result(model, forward, precision)
        with trying_channels_last(model):
            found = agreement(reference, pass_result(model, forward, precision))
            if found.cosine is None or found.cosine < MIN_COSINE or (found.loss_difference or 0) > 0.01:
                return None
            converted = _pass_seconds(model, forward, precision, ["channels_last", batch_key])
        return _pass_seconds(model, forward, precision, batch_key), converted
    except RuntimeError:
        return None

"""Choosing a worker's precision and memory layout by measuring its own model on its own batch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from mpt.cache import recall, remember
from mpt.devices.local import DTYPES, describe, is_out_of_memory
from mpt.precision.autocast import is_native
from mpt.precision.compare import PassResult, agreement, pass_result, settled_result, time_pass
from mpt.precision.layout import convolution_weights, trying_channels_last
from mpt.precision.mode import Precision
from mpt.precision.replay import Forward
from mpt.runs.events import Note

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

CLEAR_MARGIN = 1.1  # a smaller gain may be noise, and is not worth the rounding
MIN_COSINE = 0.98
MIN_MODULE_COSINE = 0.5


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


def _choose(
    halves: list[str],
    model: nn.Module,
    forward: Forward,
    device: torch.device,
    config: "PrecisionConfig",
    batch_key: object,
) -> Choice:
    precisions = {name: Precision(name, device, config.fp32_ops) for name in ("fp32", *halves)}
    seconds: dict[str, float] = {}
    rejected: dict[str, str] = {}
    reference = None
    for name, precision in precisions.items():
        try:
            seconds[name] = _pass_seconds(model, forward, precision, batch_key)
            if name == "fp32":
                # Unlike speed, agreement depends on the weights and the data, so it is never cached.
                reference = pass_result(model, forward, precision)
        except Exception as error:
            if name == "fp32" and not is_out_of_memory(error):
                raise
            seconds.pop(name, None)
            rejected[name] = _failure(error)

    chosen = "fp32"
    for name in rank_candidates(seconds):
        try:
            objection = _objection(reference, settled_result(model, forward, precisions[name], config))
        except Exception as error:
            objection = _failure(error)
        if objection is None:
            chosen = name
            break
        rejected[name] = objection

    if not seconds:
        chosen, reason = halves[0], "no precision fits the batch, and this one needs the least memory"
    elif chosen == "fp32":
        reason = "no half precision is both clearly faster and safe"
    elif "fp32" in seconds:
        reason = f"{seconds['fp32'] / seconds[chosen]:.1f}× as fast as fp32, and its gradients agree"
    else:
        reason = "fp32 does not fit in memory"
    notes = [
        Note(severity="info", code="precision-rejected", message=f"auto passed over {name}: {why}.")
        for name, why in rejected.items()
        if name != chosen
    ]
    return Choice(precisions[chosen], reason, seconds, notes)


def _obey(
    precision: Precision, model: nn.Module, forward: Forward, batch_key: object, mode_key: str
) -> Choice:
    if is_native(precision.device, precision.dtype):
        return Choice(precision, "as configured")
    both = Precision("fp32", precision.device, precision.fp32_ops), precision
    try:
        seconds = {each.name: _pass_seconds(model, forward, each, batch_key) for each in both}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Choice(precision, "as configured")
    slowdown = seconds[precision.name] / seconds["fp32"]
    note = Note(
        severity="warning",
        code="slow-precision",
        message=f"{describe(precision.device).name} has no fast {precision.name} arithmetic, so it is "
        f"emulated: a pass takes {slowdown:.1f}× as long as in fp32.",
        fix=f"{mode_key}=fp32",
    )
    return Choice(precision, "as configured", seconds, [note] if slowdown > 1 or precision.emulated else [])


def choose_precision(
    requested: str,
    model: nn.Module,
    forward: Forward,
    device: torch.device,
    config: "PrecisionConfig",
    batch_key: object,
    mode_key: str = "precision.mode",
) -> Choice:
    """Obey a named precision, with a warning if it is slow. For `auto`, take the fastest safe one.

    `mode_key` is the config key that asked for it.
    """
    if requested != "auto":
        return _obey(Precision(requested, device, config.fp32_ops), model, forward, batch_key, mode_key)
    halves = [name for name in ("bf16", "fp16") if is_native(device, DTYPES[name])]
    if not halves:
        return Choice(Precision("fp32", device, config.fp32_ops), "no half-precision hardware")
    return _choose(halves, model, forward, device, config, batch_key)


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

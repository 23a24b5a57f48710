"""Choosing a worker's precision by probing its own model on its own batch.

A half precision is safe if its pass is finite and its gradient points where fp32's does. Some models, such
as a pretrained ResNet with a new head, have a gradient that turns at the slightest change of their weights.
There a low cosine says nothing about training, since every step moves the weights by more. So a half
precision that disagrees is judged again, against what a change of its own rounding's size does in fp32.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from mpt.devices.local import DTYPES, NO_CUDNN_ENGINE, is_out_of_memory
from mpt.errors import InputError
from mpt.precision.layout import convolution_weights
from mpt.precision.probe import Agreement, PassResult, Probe, agreement
from mpt.runs.events import Note

CLEAR_MARGIN = 1.1  # a smaller gain may be noise, and is not worth the rounding
MIN_COSINE, MIN_MODULE_COSINE = 0.98, 0.5
# A half precision rounds after every operation, so it may stray this many times as far as nudged weights do,
SENSITIVITY_MARGIN = 8.0
# as long as the loss and the gradient's size stay near fp32's.
MOST_LOSS_DIFFERENCE, MOST_NORM_RATIO = 0.05, 2.0
_NOT_FINITE = "its loss or gradients are not finite"
_FP32_TOO_LARGE = "fp32 does not fit in memory"


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    pass_seconds: dict[str, float] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)  # precisions, each with the reason


def choose_precision(
    probe: Probe, fitting: Collection[str] = DTYPES, stored: str | None = None, compares: bool = True
) -> Choice:
    """Return the fastest safe precision among those in which the weights fit the device.

    `stored` is the precision in which a frozen base was loaded. Without `compares`, as for a model that
    visits the device a block at a time, nothing is timed, and a finite pass is enough.
    """
    halves: list[str] = [name for name in ("bf16", "fp16") if name in probe.device.native_halves()]
    if not halves and "fp32" in fitting:
        return Choice("fp32", "no half-precision hardware")
    rejected: dict[str, str] = {}
    if stored and stored in halves and _is_finite(probe, stored, rejected):
        return Choice(stored, f"the frozen weights are stored in {stored}")
    halves = [name for name in halves if name not in rejected]
    if compares and "fp32" in fitting:
        try:
            return _fastest_safe(probe, halves, rejected)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            rejected["fp32"] = _failure(error)
    return _first_finite(probe, halves, "fp32" in fitting and not compares, stored, rejected)


def precision_notes(probe: Probe, choice: Choice, mode_key: str | None, fp32_would_do: bool) -> list[Note]:
    """Say what `auto` passed over, and what would be faster. `mode_key` is the key that named a precision."""
    name, info = choice.name, probe.device.describe()
    notes = [
        Note(
            severity="info",
            code="precision-rejected",
            message=f"Choosing a precision, mpt took {name} and rejected {other}: {why}.",
        )
        for other, why in choice.rejected.items()
        if other != name
    ]
    if mode_key and not probe.device.is_native(DTYPES[name]):
        message = f"{info.name} has no fast {name} arithmetic, so it is emulated, which is slower than fp32."
        notes.append(
            Note(severity="warning", code="slow-precision", message=message, fix=f"{mode_key}=fp32")
            if fp32_would_do
            else Note(severity="info", code="emulated-precision", message=message)
        )
    if name == "fp32" and info.native_tf32 and not probe.uses_tf32 and convolution_weights(probe.model):
        message = (
            "TF32 would make the convolutions faster. mpt leaves it off, as it rounds inputs to 10 bits; "
            "plain torch has it on for them."
        )
        notes.append(Note(severity="info", code="tf32-off", message=message, fix="precision.tf32=true"))
    return notes


def _fastest_safe(probe: Probe, halves: list[str], rejected: dict[str, str]) -> Choice:
    # Unlike speed, agreement depends on the weights and the data, so it is never remembered.
    reference, seconds, results = probe.result("fp32"), {"fp32": probe.seconds("fp32")}, {}
    for name in halves:
        try:
            results[name], seconds[name] = probe.result(name), probe.seconds(name)
        except Exception as error:
            rejected[name] = _failure(error)
    faster = [name for name in results if seconds[name] * CLEAR_MARGIN <= seconds["fp32"]]
    # bf16 needs no loss scaler, so it wins a near tie.
    for name in sorted(faster, key=lambda name: seconds[name] * (CLEAR_MARGIN if name == "fp16" else 1)):
        if objection := _objection(probe, name, reference, results[name]):
            rejected[name] = objection
        else:
            reason = f"{seconds['fp32'] / seconds[name]:.1f}× as fast as fp32, and its gradients agree"
            return Choice(name, reason, seconds, rejected)
    return Choice("fp32", "no half precision is both clearly faster and safe", seconds, rejected)


def _first_finite(
    probe: Probe, halves: list[str], fp32_fits: bool, stored: str | None, rejected: dict[str, str]
) -> Choice:
    """Take the first precision whose pass is finite: one that the device has, or else a slow one."""
    slow = ["fp16", "bf16"] if stored == "fp16" and not halves else ["bf16"]
    names = list(dict.fromkeys([*halves, *(["fp32"] if fp32_fits else slow)]))
    reason = "by the hardware, since there is no room to compare precisions" if fp32_fits else _FP32_TOO_LARGE
    for name in names:
        if name not in rejected and _is_finite(probe, name, rejected):
            return Choice(name, reason, rejected=rejected)
    if rejected.get("fp16") == _NOT_FINITE != rejected[wide := "fp32" if fp32_fits else "bf16"]:
        if wide == "bf16" and "memory" not in rejected[wide]:
            raise InputError(
                f"precision: on {probe.device.describe().name} the first batch is not finite in fp16, "
                f"{_FP32_TOO_LARGE}, and bf16 cannot run: {rejected[wide]}. Leave this device out of "
                "distributed.workers, or keep the modules that overflow in precision.fp32_modules."
            )
        names = [wide]
    # The batch itself is at fault, or too large. Training then skips it, takes less of it, or says why.
    return Choice("bf16" if "bf16" in probe.device.native_halves() else names[0], reason, rejected=rejected)


def _is_finite(probe: Probe, name: str, rejected: dict[str, str]) -> bool:
    try:
        if not probe.result(name).finite:
            rejected[name] = _NOT_FINITE
    except Exception as error:
        rejected[name] = _failure(error)
    return name not in rejected


def _objection(probe: Probe, name: str, reference: PassResult, result: PassResult) -> str | None:
    if not reference.finite:
        return "the first batch is not finite even in fp32, so its gradients could not be checked"
    if not result.finite:
        return _NOT_FINITE
    found = agreement(reference, result)
    if not found.modules or found.cosine is None:
        return None
    module, worst = found.modules[0]
    if found.cosine >= MIN_COSINE and worst >= MIN_MODULE_COSINE:
        return None
    if _within_sensitivity(probe, name, reference, found):
        return None
    return f"its gradients disagree with fp32's (cosine {found.cosine:.3f}; {worst:.3f} in {module})"


def _within_sensitivity(probe: Probe, name: str, reference: PassResult, found: Agreement) -> bool:
    """Return whether fp32's own gradient strays about as far when the weights are nudged."""
    same_size = 1 / MOST_NORM_RATIO <= found.norm_ratio <= MOST_NORM_RATIO
    if not same_size or (found.loss_difference or 0) > MOST_LOSS_DIFFERENCE:
        return False
    try:
        own = agreement(reference, probe.nudged_result(name))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    if own.cosine is None or found.cosine is None:
        return False
    nudged = dict(own.modules)
    rows = [(found.cosine, own.cosine, MIN_COSINE)]
    rows += [(cosine, nudged[module], MIN_MODULE_COSINE) for module, cosine in found.modules]
    return all(half >= least or 1 - half <= SENSITIVITY_MARGIN * (1 - fp32) for half, fp32, least in rows)


def _failure(error: Exception) -> str:
    if NO_CUDNN_ENGINE in str(error):
        return "cuDNN ran out of memory, or has no kernel for it"
    if is_out_of_memory(error):
        return "it ran out of memory"
    return f"it failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"

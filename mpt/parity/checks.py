"""Tolerances, and the comparison of a result with its float64 reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mpt.devices.errors import DeviceError
from mpt.parity.block import Block, reference
from mpt.parity.cases import FIXED

EPSILON = {"fp32": 2.0**-23, "bf16": 2.0**-7, "fp16": 2.0**-10}
FIXED_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Check:
    backend: str
    device: str
    name: str  # of the device or adapter
    case: str
    precision: str
    max_abs_err: float | None  # None where there is no number: `error` says why
    tolerance: float
    passed: bool
    error: str | None = None


@dataclass
class Results:
    checks: list[Check] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what was not run, and why

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)


def tolerance(precision: str, expected: np.ndarray, condition: float = 0.0) -> float:
    """How far a correct kernel may be from `expected`, given inputs that the precision holds exactly.

    It rounds a few intermediate results to the precision, and sums in fp32. Subtracting a mean that is
    `condition` standard deviations from zero magnifies fp32's rounding by that much.
    """
    peak = float(np.abs(expected).max())
    return (4 * EPSILON[precision] + 128 * EPSILON["fp32"]) * peak + 16 * EPSILON["fp32"] * condition


@dataclass(frozen=True)
class Checker:
    """Makes the checks of one device in one precision."""

    backend: str
    device: str
    name: str
    precision: str
    repeats: int = 1

    def check_block(self, block: Block, run: Callable[[Block], np.ndarray]) -> Check:
        expected = reference(block)
        if block.name == FIXED and self.precision == "fp32":
            allowed = FIXED_TOLERANCE
        else:
            allowed = tolerance(self.precision, expected.output, expected.condition)
        return self.check(block.name, lambda: run(block), expected.output, allowed)

    def check(self, case: str, run: Callable[[], np.ndarray], expected: np.ndarray, allowed: float) -> Check:
        """The worst of several runs, since a flaky card is right most of the time."""
        where = (self.backend, self.device, self.name, case, self.precision)
        try:
            worst = max(_largest_error(run(), expected) for _ in range(self.repeats))
        except (DeviceError, ArithmeticError) as error:
            return Check(*where, None, allowed, passed=False, error=str(error))
        return Check(*where, worst, allowed, passed=worst < allowed)


def _largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        raise ArithmeticError(f"the result has shape {actual.shape}, not {expected.shape}")
    error = float(np.abs(actual - expected).max())
    if not math.isfinite(error):
        raise ArithmeticError("the result holds NaN or infinity")
    return error

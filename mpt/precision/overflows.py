"""Overflows counted by epoch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EpochOverflows:
    steps: int
    overflows: int
    warning: str | None  # set when they were frequent


class OverflowCounter:
    """Call `record` at each step and `end_epoch` at each epoch's end.

    Overflows are frequent when they cost over `frequent` of an epoch's steps, and at least three.
    Those before the first clean step are a scale settling: they are counted, but raise no warning.
    """

    def __init__(self, frequent: float = 0.05) -> None:
        self.frequent = frequent
        self.epochs: list[EpochOverflows] = []
        self._steps = self._overflows = self._settling = 0
        self._settled = False

    def record(self, overflow: bool) -> None:
        self._steps += 1
        self._overflows += overflow
        self._settled = self._settled or not overflow
        self._settling += not self._settled

    def end_epoch(self) -> EpochOverflows:
        unexpected = self._overflows - self._settling
        warning = None
        if unexpected >= 3 and unexpected > self.frequent * self._steps:
            warning = (
                f"{self._overflows} of this epoch's {self._steps} steps "
                f"({self._overflows / self._steps:.0%}) overflowed and were skipped."
            )
        self.epochs.append(EpochOverflows(self._steps, self._overflows, warning))
        self._steps = self._overflows = self._settling = 0
        return self.epochs[-1]

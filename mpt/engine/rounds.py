"""What an engine is given and gives back. A round is the work between two syncs.

It is one batch, or under el-che a window of several.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class LocalBatch:
    """This worker's samples of one batch."""

    step: int
    epoch: int
    indices: np.ndarray
    units: float  # samples, padded tokens, or the sum of their costs
    prefetched: list[np.ndarray] = field(default_factory=list)  # the micro-batches that the prefetcher has


@dataclass
class Round:
    start: int  # its first step
    stop: int  # the step after its last
    samples: list[int]  # by rank
    batches: list[LocalBatch] = field(default_factory=list)
    tokens: int = 0
    whole: bool = False  # each batch is one worker's alone
    overlap: bool = False  # its sync may run behind the next round
    shared: bool = False  # all workers have the same samples, as the stages of a pipeline do

    @property
    def size(self) -> int:
        """Its number of samples."""
        return self.samples[0] if self.shared else sum(self.samples)


@dataclass(frozen=True)
class RoundResult:
    """What all workers know of a round after its sync."""

    round: Round
    table: np.ndarray  # every worker's StepStats, by rank
    multiplier: float  # of the learning rate
    grad_norm: float
    updates: int  # optimizer steps that moved the weights
    skipped: int  # batches
    non_finite_streak: int  # non-finite steps in a row
    scale: float | None

"""A round is the work between two syncs: one batch, or under el-che a window of them."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Task:
    """This worker's samples of one batch."""

    step: int
    epoch: int
    indices: np.ndarray
    units: float  # samples, or padded tokens
    queued: list[np.ndarray] = field(default_factory=list)  # its micro-batches, once the feed has them


@dataclass
class Round:
    start: int
    stop: int
    samples: list[int]  # by rank
    tasks: list[Task] = field(default_factory=list)
    tokens: int = 0
    whole: bool = False  # each batch is one worker's alone
    overlap: bool = False  # its sync may run behind the next round


@dataclass(frozen=True)
class Synced:
    """What all workers know of a round after its sync."""

    round: Round
    table: np.ndarray
    multiplier: float  # of the learning rate
    grad_norm: float
    updates: int  # optimizer steps that moved the weights
    skipped: int  # batches
    stuck: int  # non-finite steps in a row
    scale: float | None

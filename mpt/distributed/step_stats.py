"""The row of numbers that each worker sends with its gradients: losses, timings and requests.

A sync gives every worker all the rows, as a table with one row for each rank.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

MAX_SCALARS = 32


class Column(IntEnum):
    # Requests. All workers act on a request from any one of them.
    SIGNAL = 0
    SAVE = 1
    VALIDATE = 2
    OUT_OF_TIME = 3
    EVENTS = 4  # this worker has events for rank 0 to write
    # Seconds since the last sync. The time of a sync is known only afterwards, so it is sent with the next.
    DATA = 5
    COMPUTE = 6
    OPTIMIZER = 7
    SYNC = 8
    # The work that those seconds went into.
    UNITS = 9  # samples, or padded tokens
    BATCHES = 10
    MEMORY = 11
    PEAK_MEMORY = 12
    # A window of local steps.
    TRANSFER = 13
    DRIFT = 14
    WORK = 15  # samples in steps that were not skipped
    UPDATES = 16
    SKIPPED = 17
    NON_FINITE_STREAK = 18
    NORM = 19
    SCALER = 20  # and the six after it
    # One step.
    RETRY = 27
    SAMPLES_RANGES = 28  # this worker will replay a pass, to measure its values in fp16
    PEAK = 29
    SQUARES = 30  # of the summed gradients that this worker owns, where they are sharded
    LOADED = 31  # the samples that reached the model, by which the workers' buffers are averaged
    WEIGHT = 32
    LOSS = 33  # times the weight


REQUESTS = slice(Column.SIGNAL, Column.EVENTS + 1)
SECONDS = slice(Column.DATA, Column.SYNC + 1)
SCALER = slice(Column.SCALER, Column.RETRY)
STEP = slice(Column.RETRY, None)
SCALARS = Column.LOSS + 1  # the user's: a weighted sum, then its weight, for each
USED = SCALARS + 2 * MAX_SCALARS  # then one column a parameter: whether it got a gradient
MEANS = slice(Column.WEIGHT, USED)


class StepStats:
    """One worker's row. Values that are on a GPU stay there until the step's one read-back."""

    def __init__(self, width: int = USED) -> None:
        self.row = np.zeros(width)
        self._on_device: dict[int, Tensor] = {}

    def add(self, column: int, value: float | Tensor) -> None:
        if isinstance(value, Tensor) and not value.is_cpu:
            self._on_device[column] = self._on_device.get(column, 0.0) + value.float()
        else:
            self.row[column] += float(value)

    def clear(self, columns: slice) -> None:
        self.row[columns] = 0
        self._on_device.clear()

    def write(self, row: Tensor) -> None:
        row.copy_(torch.from_numpy(self.row).float(), non_blocking=True)
        for column, value in self._on_device.items():
            row[column].add_(value)

"""What each column of a worker's post means."""

from enum import IntEnum

MAX_SCALARS = 32


class Column(IntEnum):
    # Requests. One worker's is everybody's.
    SIGNAL = 0
    SAVE = 1
    VALIDATE = 2
    OUT_OF_TIME = 3
    MAIL = 4
    # Seconds since the last post. A wait for the sum is known only afterwards, so it is told a sync late.
    DATA = 5
    COMPUTE = 6
    OPTIMIZER = 7
    LINK = 8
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
    STUCK = 18
    NORM = 19
    SCALER = 20  # and the six after it
    # One step.
    RETRY = 27
    PEAK = 28
    WEIGHT = 29
    LOSS = 30  # times the weight


REQUESTS = slice(Column.SIGNAL, Column.MAIL + 1)
SECONDS = slice(Column.DATA, Column.LINK + 1)
SCALER = slice(Column.SCALER, Column.RETRY)
STEP = slice(Column.RETRY, None)
SCALARS = Column.LOSS + 1  # the user's: a weighted sum, then its weight, for each
USED = SCALARS + 2 * MAX_SCALARS  # then one column a parameter: whether it got a gradient
MEANS = slice(Column.WEIGHT, USED)

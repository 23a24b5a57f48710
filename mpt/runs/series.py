"""The rows of a run's Steps events, as columns, in bounded memory if asked."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from math import nan

import numpy as np

from mpt.runs.events import Steps

STANDARD = ("step", "seconds", "loss", "lr", "grad_norm", "scale", "skipped")


def extremes(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A mask of the lowest and the highest value of each bucket, given the index where each starts."""
    sizes = np.diff(starts, append=len(values))
    keep = np.zeros(len(values), dtype=bool)
    lows, highs = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    varies = (lows < highs) | (values[starts] != lows)  # the second: it starts with NaN
    keep[starts[~varies]] = True
    for extreme in (lows, highs) if varies.any() else ():
        hits = np.flatnonzero(values == np.repeat(np.where(varies, extreme, nan), sizes))
        keep[hits[np.diff(np.searchsorted(starts, hits, side="right"), prepend=0) > 0]] = True
    return keep


def thin(x: np.ndarray, y: np.ndarray, buckets: int) -> np.ndarray:
    """The indices that draw the same curve at `buckets` pixels across: no spike is lost."""
    if len(x) <= 2 * buckets:
        return np.arange(len(x))
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], buckets, endpoint=False)))
    keep = extremes(y, starts[starts < len(x)])
    keep[[0, -1]] = True
    return np.flatnonzero(keep)


class Series:
    """`series["loss"]` is a float64 array with one value a row, and NaN where there is none.

    Past `limit` rows, older ones are thinned to an even sample plus the extremes around each.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._columns = {name: array("d") for name in STANDARD}
        self._even = np.ones(0, dtype=bool)  # of the rows thinned so far, those of the even sample

    def __len__(self) -> int:
        return len(self._columns["step"])

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self._columns[name])

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    @property
    def scalar_names(self) -> list[str]:
        """The columns that the user's own step added."""
        return self.names[len(STANDARD) :]

    @property
    def thinned(self) -> bool:
        return len(self._even) > 0

    def as_rows(self) -> np.ndarray:
        """Each column in the order of `names`, then whether each row is of the even sample."""
        even = np.pad(self._even, (0, len(self) - len(self._even)), constant_values=True)
        return np.vstack([*self._columns.values(), even])

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: np.ndarray, limit: int) -> "Series":
        series = cls(limit)
        series._columns = {
            name: array("d", row.tobytes()) for name, row in zip(names, rows[:-1], strict=True)
        }
        series._even = rows[-1].astype(bool)
        return series

    def even(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps and finite values, without the rows kept for being extreme, which would bias a mean."""
        values = self[name]
        keep = np.isfinite(values)
        keep[: len(self._even)] &= self._even
        return self["step"][keep], values[keep]

    def recent(self, name: str, rows: int = 1) -> float | None:
        """The mean of the finite values among the last rows."""
        values = [value for value in self._columns[name][-rows:] if value == value]
        return sum(values) / len(values) if values else None

    def extend(self, event: Steps) -> None:
        before, rows = len(self), len(event.step)
        given: dict[str, Sequence[float | None]] = {
            "step": event.step,
            "seconds": event.seconds,
            "loss": event.loss,
            "lr": event.lr,
            "grad_norm": event.grad_norm,
            "scale": event.scale,
            "skipped": [event.skipped.count(step) for step in event.step] if event.skipped else [0.0] * rows,
        }
        for name, values in event.scalars.items():
            name = f"train_{name}" if name in STANDARD else name
            given[name] = values
            if name not in self._columns:
                self._columns[name] = array("d", [nan]) * before
        for name, column in self._columns.items():
            column.frombytes(_packed(given.get(name, ()), rows))
        if self._limit and len(self) > self._limit:
            self._thin(self._limit)

    def truncate(self, step: int) -> None:
        """Forget the rows past `step`."""
        rows = bisect_right(self._columns["step"], step)
        for column in self._columns.values():
            del column[rows:]
        self._even = self._even[:rows]

    def _thin(self, limit: int) -> None:
        old = len(self) - limit // 16
        steps = self["step"][:old]
        watched = ["loss", "grad_norm", "scale", "skipped", *self.scalar_names]
        buckets = max(1, limit // 2 // (1 + 2 * len(watched)))
        # A power of two, so that the next thinning's buckets are unions of these.
        width = 1 << int(steps[-1] // buckets).bit_length()
        starts = np.flatnonzero(np.diff(np.floor(steps / width), prepend=-1))
        even = np.zeros(old, dtype=bool)
        even[starts] = True
        keep = even.copy()
        for name in watched:
            keep |= extremes(np.frombuffer(self._columns[name], count=old), starts)
        kept = np.flatnonzero(keep)
        for column in self._columns.values():
            column[:old] = array("d", np.frombuffer(column)[kept].tobytes())
        self._even = even[keep]


def _packed(values: Sequence[float | None], rows: int) -> bytes:
    """As float64. struct converts a list about twice as fast as array or numpy do."""
    if len(values) != rows:
        return struct.pack("d", nan) * rows
    try:
        return struct.pack(f"{rows}d", *values)
    except struct.error:
        return struct.pack(f"{rows}d", *(nan if value is None else value for value in values))

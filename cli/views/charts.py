"""Curves drawn with characters."""

import numpy as np
from rich.text import Text

from mpt.runs import units

_BLOCKS = "▁▂▃▄▅▆▇█"
_BRAILLE_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def sparkline(x: np.ndarray, y: np.ndarray, width: int, bounds: tuple[float, float] | None = None) -> str:
    """Draw y as one line of blocks, scaled to `bounds` (by default, its own range)."""
    if not len(x) or width < 1:
        return ""
    width = min(width, len(x))
    column = _columns(x, width)
    counts = np.bincount(column, minlength=width)
    filled = np.flatnonzero(counts)
    means = np.interp(np.arange(width), filled, np.bincount(column, y)[filled] / counts[filled])
    low, high = bounds or (means.min(), means.max())
    span = high - low
    levels = np.rint((means - low) / span * 7).clip(0, 7) if span > 1e-9 * abs(low) else np.full(width, 3)
    return "".join(_BLOCKS[int(level)] for level in levels)


def plot(x: np.ndarray, y: np.ndarray, width: int, height: int, style: str, log: bool = False) -> Text:
    """A braille plot with its axes. Each column spans its least to its greatest value, so spikes show."""
    known = np.isfinite(y)
    x, y = x[known], y[known]
    labels = {0: units.number(y.max()), height - 1: units.number(y.min())}
    margin = max(9, *map(len, labels.values()))
    width -= margin + 2
    dots = _trace(x, np.log(y) if log else y, 2 * width, 4 * height)
    cells = (dots.reshape(height, 4, width, 2) * _BRAILLE_DOTS[:, None, :]).sum(axis=(1, 3))
    drawing = Text(no_wrap=True)
    for index, row in enumerate(cells):
        drawing.append(f"{labels.get(index, ''):>{margin}} {'┤' if index in labels else '│'}", "dim")
        drawing.append("".join(chr(0x2800 + cell) if cell else " " for cell in row) + "\n", style)
    first, last = f"step {x[0]:,.0f}", f"{x[-1]:,.0f}"
    return drawing.append(" " * (margin + 2) + first + last.rjust(width - len(first)), "dim")


def _columns(x: np.ndarray, width: int) -> np.ndarray:
    return np.clip(((x - x[0]) / ((x[-1] - x[0]) or 1) * width).astype(int), 0, width - 1)


def _trace(x: np.ndarray, y: np.ndarray, width: int, height: int) -> np.ndarray:
    row = (y.max() - y) / (np.ptp(y) or 1) * (height - 1)
    edges = np.interp(np.linspace(x[0], x[-1], width + 1), x, row)
    top, bottom = np.minimum(edges[:-1], edges[1:]), np.maximum(edges[:-1], edges[1:])
    column = _columns(x, width)
    np.minimum.at(top, column, row)
    np.maximum.at(bottom, column, row)
    rows = np.arange(height)[:, None]
    return (rows >= np.rint(top)) & (rows <= np.rint(bottom))

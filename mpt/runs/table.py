"""A run's series as one table, for notebooks and spreadsheets."""

import csv
from collections.abc import Mapping
from typing import TextIO

import numpy as np

from mpt.runs.run import Run

_CHUNK = 10_000


def columns(run: Run) -> dict[str, np.ndarray]:
    """Equal-length arrays, one row a sync, with validation metrics at their steps and NaN elsewhere."""
    trained = run.series["step"]
    steps = np.union1d(trained, [event.step for event in run.validations_from_start])
    rows = np.searchsorted(steps, trained)
    table = {}
    for name in run.series.names:
        table[name] = np.full(len(steps), np.nan)
        table[name][rows] = run.series[name]
    table["step"] = steps.astype(np.int64)
    for event in run.validations_from_start:
        row = np.searchsorted(steps, event.step)
        if np.isnan(table["seconds"][row]):
            table["seconds"][row] = event.seconds
        for name, value in event.metrics.items():
            if name not in table:
                table[name] = np.full(len(steps), np.nan)
            table[name][row] = np.nan if value is None else value
    return table


def write_csv(runs: Mapping[str, Run], file: TextIO) -> None:
    """Write the runs' series as CSV. With several runs, a first column names each."""
    tables = {label: columns(run) for label, run in runs.items()}
    names = list(dict.fromkeys(name for table in tables.values() for name in table))
    several = len(runs) > 1
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["run"] * several + [_as_text(name) for name in names])
    for label, table in tables.items():
        for start in range(0, len(table["step"]), _CHUNK):
            size = len(table["step"][start : start + _CHUNK])
            cells = [
                _cells(table[name][start : start + size]) if name in table else [""] * size for name in names
            ]
            writer.writerows(zip(*[[_as_text(label)] * size] * several, *cells, strict=True))


def _cells(values: np.ndarray) -> list[str]:
    return ["" if value != value else repr(value).removesuffix(".0") for value in values.tolist()]


def _as_text(words: str) -> str:
    """Quote a cell that a spreadsheet would run as a formula."""
    return f"'{words}" if words.startswith(("=", "+", "-", "@", "\t", "\r")) else words

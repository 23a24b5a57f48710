"""What `mpt bench` shows: a progress bar on standard error, then tables."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mpt.bench.results import Report
from mpt_cli.views.terminal import heading, is_interactive, make_console, printable, show, table, text

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "samples_per_second": ("samples/s", lambda speed: f"{speed:,.{1 if speed < 100 else 0}f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "spread": ("spread", lambda ends: f"±{(ends[1] - ends[0]) / (ends[1] + ends[0]):.0%}"),
    "precision": ("precision", str),
    "memory_bytes": ("MiB", lambda size: f"{size / 2**20:,.0f}"),
    "share_of_summed_speed": ("of sum", "{:.0%}".format),
    "loss": ("loss", "{:.4f}".format),
    "seconds_to_target": ("to target", "{:.1f} s".format),
}


class TrialBar:
    """A progress bar that is redrawn only between trials, so as not to slow one. Piped, a line each."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", total=None)
        self._total = self._begun = 0

    def expect(self, trials: int) -> None:
        self._total += trials

    def begin(self, name: str) -> None:
        name = printable(name)
        self._bar.update(self._task, description=name, completed=self._begun, total=self._total, refresh=True)
        self._begun += 1
        if self._bar.disable:
            print(f"[{self._begun}/{self._total}] {name}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[TrialBar]:
    columns = (
        BarColumn(30),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    drawn = is_interactive() and sys.stderr.isatty()
    bar = Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, disable=not drawn
    )
    with bar if drawn else contextlib.nullcontext():
        yield TrialBar(bar)


def print_report(report: Report, command: list[str]) -> None:
    console, rows = make_console(), [result.as_json() for result in report.results]
    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows)]
    if "spread" in keys and all(len(result.measurements) < 2 for result in report.results):
        keys.remove("spread")  # one round would read as ±0%
    if report.recommended and "loss" in keys:
        keys.remove("loss")  # trials stopped by the clock end at different steps
    cells = [
        [row["name"] + " *" * bool(row["changes_maths"])]
        + ["-" if row[key] is None else _COLUMNS[key][1](row[key]) for key in keys]
        for row in rows
    ]
    show(console, table(["", *(_COLUMNS[key][0] for key in keys)], cells))
    if reasons := sorted({part for row in rows for part in (row["changes_maths"] or "").split("; ") if part}):
        show(console, text(f"* changes the maths: {', or '.join(reasons)}", "dim"))
    if "share_of_summed_speed" in keys:
        show(console, text("of sum: the share of the workers' summed speed, each measured alone", "dim"))
    if report.ratios:
        ratios = table(["", "median (range)"], [[ratio.name, str(ratio)] for ratio in report.ratios])
        show(console, heading("Speed ratios, round by round"), ratios)
        if not report.problems:
            show(console, text("All that keep the maths took the same steps and reached the same loss."))
    if report.recommended:
        show(console, heading("Recommended"))
        console.print(printable(shlex.join([*command, *report.recommended])), soft_wrap=True)
        show(
            console,
            *(text(f"{row['name']} failed: {row['failure']}", "yellow") for row in rows if row["failure"]),
        )
    show(console, *map(text, report.notes), *(text(problem, "red") for problem in report.problems))

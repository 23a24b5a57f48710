"""What `mpt sweep` shows: a live table on a terminal, a line for each start and end elsewhere."""

import contextlib
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from mpt.runs import units
from mpt.sweep.sweep import Sweep
from mpt.sweep.trial_run import TrialRun
from mpt_cli.views.terminal import STATUS_STYLES, is_interactive, make_console, printable, show, table, text

_REDRAW_SECONDS = 0.5


class SweepView:
    """With `quiet`, standard output is left alone, and the lines go to standard error."""

    def __init__(self, sweep: Sweep, quiet: bool) -> None:
        self._sweep, self._console = sweep, make_console()
        self._file = sys.stderr if quiet else sys.stdout
        drawn = is_interactive() and not quiet
        self._live = Live(console=self._console, auto_refresh=False, transient=True) if drawn else None
        self._statuses = {each: "waiting" if each.error else each.status for each in sweep.trials}
        self._next_draw = 0.0

    def __enter__(self) -> Self:
        sweep = self._sweep
        for warning in sweep.warnings:
            self._say(f"warning: {warning}")
        workers = ", ".join(worker.device for worker in sweep.workers)
        self._say(f"{units.plural(len(sweep.trials), 'trial')} on {workers}: {_counts(sweep)}")
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.refresh()
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()

    def refresh(self) -> None:
        for trial, shown in self._statuses.items():
            if trial.status != shown and not self._live:
                self._say(_line(self._sweep, trial))
            self._statuses[trial] = trial.status
        if self._live and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _REDRAW_SECONDS
            for trial in self._sweep.trials:
                if trial.status == "running":
                    trial.refresh()
            with contextlib.suppress(OSError):
                self._live.update(live_table(self._sweep, self._console.height), refresh=True)

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe must not end the sweep
            print(printable(line), file=self._file, flush=True)


def live_table(sweep: Sweep, height: int) -> RenderableType:
    """As many trials as fit: those that run, then the best so far, then the rest."""
    running = [each for each in sweep.trials if each.status == "running"]
    shown = list(dict.fromkeys([*running, *sweep.ranked(), *sweep.trials]))[: max(1, height - 3)]
    stopping = "; stopping after a checkpoint" if sweep.stop_signal else ""
    return Group(_table(sweep, shown), Text(_counts(sweep) + stopping, "dim"))


def print_results(sweep: Sweep) -> None:
    console, ranked = make_console(), sweep.ranked()
    show(console, "", _table(sweep, list(dict.fromkeys([*ranked, *sweep.trials]))), "")
    for trial in sweep.trials:
        if trial.error and trial.status != "interrupted":
            show(
                console,
                Text.assemble((f"{trial.status} ", "red"), text(f"{trial.trial.name}: {trial.error}")),
            )
    lines = []
    if ranked:
        unvalidated = " (there is no validation data)" if sweep.metric == "train_loss" else ""
        lines.append(f"best by {sweep.metric}{unvalidated}: {ranked[0].folder.path}")
        lines.append(f"compare: {shlex.join(['mpt', 'inspect-run', str(sweep.folder)])}")
    elif any(trial.status == "completed" for trial in sweep.trials):
        lines.append(
            f'No trial is best, as none has a value for "{sweep.metric}". See checkpoint.best.metric.'
        )
    if sweep.exit_status > 1:
        lines.append("The sweep was stopped. The same command goes on with it.")
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _table(sweep: Sweep, trials: Sequence[TrialRun]) -> RenderableType:
    metric = sweep.metric
    rows: list[list[str | Text]] = [
        [
            *trial.trial.values.values(),
            Text(trial.status, STATUS_STYLES.get(trial.status, "dim")),
            trial.device or "",
            f"{trial.run.step:,}/{trial.run.started.total_steps:,}" if trial.run.started else "",
            units.clock(trial.run.progress.train_seconds) if trial.run.progress else "",
            units.metric(metric, sweep.score(trial, metric)),
        ]
        for trial in trials
    ]
    return table([*sweep.keys, "status", "device", "step", "time", metric], rows, left=len(sweep.keys) + 2)


def _line(sweep: Sweep, trial: TrialRun) -> str:
    if trial.status == "running":
        return f"{trial.trial.name}: started on {trial.device}"
    score = f"{sweep.metric} {units.metric(sweep.metric, sweep.score(trial, sweep.metric))}"
    return f"{trial.trial.name}: {trial.status}. {trial.error.partition(chr(10))[0] or score}"


def _counts(sweep: Sweep) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in sweep.trials).items())

"""What `mpt inspect-run` prints for one run: its outcome and findings, then plots and timings."""

from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from mpt.runs import phrases, timing, units
from mpt.runs.events import Progress
from mpt.runs.findings import find_all
from mpt.runs.run import Run
from mpt_cli.views.charts import plot, sparkline
from mpt_cli.views.check import choice
from mpt_cli.views.summary import overview, print_paths, workers
from mpt_cli.views.terminal import facts, heading, make_console, show, table, text

_WORKERS_ACROSS = 4


def print_run(run: Run) -> None:
    console = make_console()
    show(console, *_sections(run, min(console.width, 100)))
    print_paths(console, run)


def _sections(run: Run, width: int) -> Iterator[RenderableType]:
    findings = find_all(run)
    yield from overview(run, findings)
    if not findings:
        yield Text("\nNothing to change was found.", "green")
    if run.ended and run.ended.traceback:
        yield heading("Traceback")
        yield text(run.ended.traceback.rstrip())
    if progress := run.progress:
        yield from _plots(run, max(width, 40))
        yield heading("Workers")
        yield workers(run)
        if trends := list(_trends(run, max(10, width - 40))):
            yield ""
            yield facts(trends)
        yield heading(f"Where {units.duration(timing.wall_seconds(progress))} went")
        yield from _time(run, progress)
    if setup := list(_setup(run)):
        yield heading("Set-up")
        yield facts(setup)


def _plots(run: Run, width: int) -> Iterator[RenderableType]:
    steps = run.series["step"]
    for title, name, height, style in (("Loss", "loss", 8, "cyan"), ("Loss scale", "scale", 4, "magenta")):
        values = run.series[name]
        known = values[np.isfinite(values)]
        if len(known) > 1 and known.min() < known.max():
            log = known.min() > 0 and (name == "scale" or known.max() > 8 * np.median(known))
            yield heading(title).append(" (log scale)" if log else "", "dim not bold")
            yield plot(steps, values, width, height, style, log)


def _trends(run: Run, width: int) -> Iterator[tuple[str, Text]]:
    """How the shares and the anchor moved."""
    moving = {
        f"share {rank}": [(e.step, w.share) for e in run.history for w in e.workers if w.rank == rank]
        for rank in (run.plans if len(run.plans) > 1 else ())
    }
    moving["anchor"] = [(event.step, event.anchor) for event in run.history if event.anchor is not None]
    moving["drift"] = [(event.step, event.drift) for event in run.history if event.drift is not None]
    for label, rows in moving.items():
        if len(rows) > 1:
            steps, values = np.array(rows, dtype=float).T
            share = label.startswith("share")
            first, last = (units.percent(v) if share else units.number(v, 3) for v in values[[0, -1]])
            line = sparkline(steps, values, width, (0, 1 if share else 1.2 * values.max()))
            yield label, Text.assemble((line, "cyan"), f"  {first} → {last}")


def _time(run: Run, progress: Progress) -> Iterator[RenderableType]:
    whole = timing.wall_seconds(progress) or 1
    totals = run.workers
    for start in range(0, len(totals), _WORKERS_ACROSS):
        group = totals[start : start + _WORKERS_ACROSS]
        columns = [timing.breakdown(progress, worker) for worker in group]
        rows = [
            [name, *(f"{units.duration(column[part])} {column[part] / whole:4.0%}" for column in columns)]
            for part, name in timing.PART_NAMES.items()
        ]
        yield table(["", *(f"rank {worker.rank}" for worker in group)], rows)


def _setup(run: Run) -> Iterator[tuple[str, str]]:
    if started := run.started:
        yield "model", phrases.parameters(started)
        yield "data", phrases.data(started)
        yield "batch", phrases.batch(started)
        for plan in started.workers:
            yield f"rank {plan.rank}", f"{choice(plan)}\n{phrases.blocks(started, plan)}".strip()
        yield "start-up", phrases.startup(started)
    yield from ((label, value) for label, value in phrases.provenance(run) if label != "hardware")

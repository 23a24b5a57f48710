"""The short summary that is printed at the end of a run."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from mpt.runs import phrases, units
from mpt.runs.events import Ended
from mpt.runs.findings import find_all
from mpt.runs.findings.finding import Finding
from mpt.runs.folder import RunFolder
from mpt.runs.load import REPORT_ROWS, load_run
from mpt.runs.next_commands import next_commands
from mpt.runs.run import Run
from mpt_cli.views.terminal import STATUS_STYLES, facts, findings_list, make_console, show, table, text

_MOST_FINDINGS = 5


def print_summary(folder: RunFolder, ended: Ended | None = None) -> None:
    run = load_run(folder.path, REPORT_ROWS)
    run.ended = ended or run.ended  # on a full disk, the ending may not have been recorded
    # Notes of the lowest severity were shown as they came, and each fix is offered once.
    said = {note.code for note in run.notes if note.severity == "info"}
    findings: list[Finding] = []
    for finding in find_all(run):
        advised = finding.fix is not None and any(each.fix == finding.fix for each in findings)
        if finding.severity != "info" or not (finding.code in said or advised):
            findings.append(finding)
    console = make_console()
    show(console, "", *overview(run, findings[:_MOST_FINDINGS]))
    if len(findings) > _MOST_FINDINGS:
        show(console, Text(f"and {len(findings) - _MOST_FINDINGS} more: see `mpt inspect-run`", "dim"))
    if run.progress:
        show(console, "", workers(run))
    print_paths(console, run)


def overview(run: Run, findings: list[Finding]) -> Iterator[RenderableType]:
    status = phrases.status(run)
    yield Text.assemble(
        "run ",
        text(run.name, "bold"),
        "  ",
        (status, f"bold {STATUS_STYLES[status]}"),
        f"  {phrases.outcome(run)}",
    )
    yield facts(_results(run))
    if findings:
        yield ""
        yield findings_list(findings)


def _results(run: Run) -> Iterator[tuple[str, str]]:
    started, progress = run.started, run.progress
    if run.ended and run.ended.message and run.status in ("interrupted", "completed"):
        yield "stopped", run.ended.message
    if started is None or progress is None:
        return
    yield "train", f"loss {units.number(run.train_loss)}{phrases.averaged_over(run)}"
    if run.initial:
        yield "at start", phrases.metrics(run.initial.metrics)
    if last := run.final_validation:
        when = "" if last.step == run.step else f" at step {last.step:,}"
        yield "validation", phrases.metrics(last.metrics) + when
    yield "speed", phrases.speed(progress.samples, progress.tokens, progress.train_seconds)
    yield "workers", phrases.setup(started)
    yield "early gain", run.gain.message if run.gain else ""
    yield "el-che", phrases.window(progress)
    if run.setting("log.statistics", True):
        yield from phrases.scalers(progress)
    yield "simulated", phrases.simulated(started)


def workers(run: Run) -> RenderableType:
    totals = run.workers
    samples, staged = sum(worker.samples for worker in totals) or 1, run.is_pipeline
    rows = [
        [
            str(worker.rank),
            run.plans[worker.rank].device,
            phrases.precision(run.plans[worker.rank]),
            str(run.plans[worker.rank].blocks) if staged else units.percent(worker.samples / samples),
            *map(units.duration, (worker.compute_seconds, worker.wait_seconds, worker.sync_seconds)),
            phrases.peak_memory(run.plans[worker.rank], worker),
        ]
        for worker in totals
    ]
    return table(
        [
            "rank",
            "device",
            "precision",
            "blocks" if staged else "share",
            "compute",
            "wait",
            "sync",
            "peak memory",
        ],
        rows,
        left=3,
    )


def print_paths(console: Console, run: Run) -> None:
    """Print the run's paths and the commands to try next, unwrapped so that each can be copied."""
    report = run.folder.report_html
    paths = {"folder": run.folder.path, "report": report if report.exists() else None}
    console.print()
    for label, value in (paths | {"resume": phrases.resume_command(run)}).items():
        if value:
            console.print(Text.assemble((label.ljust(11), "dim"), text(str(value))), soft_wrap=True)
    for number, command in enumerate(next_commands(run)):
        label = "" if number else "next"
        console.print(Text.assemble((label.ljust(11), "dim"), text(command)), soft_wrap=True)

"""Everything worth saying about a run, the costliest first."""

from collections.abc import Iterator

from mpt.runs.finding import Finding
from mpt.runs.run import Run

_SEVERITIES = ("error", "warning", "info")


def find_all(run: Run) -> list[Finding]:
    findings = [*_ending(run), *map(Finding.of, run.notes)]
    findings += [Finding("warning", "unreadable", gap) for gap in run.gaps]
    return sorted(findings, key=lambda each: (_SEVERITIES.index(each.severity), -(each.cost_seconds or 0)))


def _ending(run: Run) -> Iterator[Finding]:
    if run.dead:
        message = (
            f"The run is dead: its launcher is gone and recorded no ending. It reached step {run.step:,}."
        )
        yield Finding("error", "dead", message, step=run.step)
    elif run.ended and run.ended.status in ("failed", "diverged"):
        message = run.ended.message or f"The run {run.ended.status} at step {run.step:,}."
        yield Finding("error", run.ended.status, message, rank=run.ended.rank, step=run.step)

"""Findings: the problems and advice that rules draw from a run's events."""

from collections.abc import Iterator

from mpt.runs.findings.finding import Finding
from mpt.runs.findings.loss import loss_spikes, worse_than_start, worsening_validation
from mpt.runs.findings.precision import overflows, with_settled_scale
from mpt.runs.findings.speed import speed_findings
from mpt.runs.findings.trends import exceeded_memory, growing_memory, slowed_workers
from mpt.runs.findings.validation import slow_fp32_validation
from mpt.runs.run import Run

_RULES = (
    speed_findings,
    slowed_workers,
    growing_memory,
    exceeded_memory,
    slow_fp32_validation,
    overflows,
    loss_spikes,
    worsening_validation,
    worse_than_start,
)
_SEVERITIES = ("error", "warning", "info")


def find_all(run: Run) -> list[Finding]:
    ruled = [finding for rule in _RULES for finding in rule(run)]
    # The warnings of single epochs add nothing to a finding about the whole run's overflows.
    covered = (
        "epoch-overflows" if {"frequent-overflows", "scale-at-floor"} & {f.code for f in ruled} else None
    )
    noted = [Finding.of(note) for note in run.notes if note.code != covered]
    findings = [*_ending(run), *(with_settled_scale(run, finding) for finding in noted), *ruled]
    if run.gain and run.gain.fix and not any(finding.speedup for finding in ruled):
        findings.append(Finding.of_gain(run.gain))
    findings += [Finding("warning", "unreadable", gap) for gap in run.gaps]
    return sorted(findings, key=_rank)


def _rank(finding: Finding) -> tuple[int, float]:
    """Sort by severity, then cost. What harms the result comes before what only costs time."""
    cost = finding.cost_seconds
    if cost is None:
        cost = 0.0 if finding.severity == "info" else float("inf")
    return _SEVERITIES.index(finding.severity), -cost


def _ending(run: Run) -> Iterator[Finding]:
    if run.dead:
        message = (
            f"The run is dead: its launcher is gone and recorded no ending. It reached step {run.step:,}."
        )
        yield Finding("error", "dead", message, step=run.step)
    elif run.ended and run.ended.status in ("failed", "diverged"):
        message = run.ended.message or f"The run {run.ended.status} at step {run.step:,}."
        yield Finding("error", run.ended.status, message, rank=run.ended.rank, step=run.step)

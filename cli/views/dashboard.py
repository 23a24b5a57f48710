"""The live dashboard, drawn from a run's current state.

Lines are laid out by hand, since a rich Table costs several times as much to draw and the
workers share this process's cores.
"""

import textwrap
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from mpt.runs import phrases, units
from mpt.runs.events import Progress, Started, WorkerPlan, WorkerTotals
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run
from mpt.runs.timing import Pace, recent_pace
from mpt_cli.views.charts import sparkline
from mpt_cli.views.terminal import PART_STYLES, SEVERITY_STYLES, STATUS_STYLES, printable

_LABEL = 7
_VALUE = 11
_WIDEST = 110
_WORKER_COLUMNS = 60


def dashboard(run: Run, width: int, height: int, now: float) -> Text:
    width = min(width, _WIDEST)
    lines = [_title(run, width)]
    started, progress = run.started, run.progress
    if started is None or progress is None or (run.launched and run.launched.time > started.time):
        waited = units.clock(max(0, now - run.launched.time)) if run.launched else ""
        lines.append(Text(f"{phrases.phase(run)}  {waited}", "dim"))
    else:
        pace = recent_pace(run)
        lines += [_bar(run, started, progress, pace, width), Text()]
        lines += _training(run, progress, pace, width)
        spare = height - 2 - len(lines) - len(started.workers) - len(_footer(run, started, width, 1))
        footer = _footer(run, started, width, min(3, max(1, spare - 2)))
        lines += [Text()] * (spare > 0)
        lines += _workers(run, started, progress, pace, width, height - 1 - len(lines) - len(footer))
        lines += [Text()] * (spare > 1 and bool(footer)) + footer
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines[: max(1, height - 1)])


def seconds_left(run: Run, pace: Pace | None) -> float | None:
    """Estimate the time left, with validation and checkpoints costing what they have so far."""
    if not (pace and run.started and run.progress):
        return None
    pauses = (run.progress.validation_seconds + run.progress.checkpoint_seconds) / max(1, run.step)
    return max(0, run.started.total_steps - run.step) * (pace.step_seconds + pauses)


def _line(*parts: str | tuple[str, str]) -> Text:
    line = Text()
    for part in parts:
        words, style = (part, "") if isinstance(part, str) else part
        line.append(printable(words).replace("\n", " "), style)
    return line


def _row(label: str, *parts: str | tuple[str, str]) -> Text:
    return _line((label.ljust(_LABEL), "dim"), *parts)


def _title(run: Run, width: int) -> Text:
    status = phrases.status(run)
    title = _line((run.name, "bold"), (f"  {phrases.setup(run.started)}" if run.started else "", "dim"))
    title.truncate(max(1, width - len(status) - 3), overflow="ellipsis", pad=True)
    return title.append(f" ● {status}", STATUS_STYLES[status])


def _bar(run: Run, started: Started, progress: Progress, pace: Pace | None, width: int) -> Text:
    done = min(1.0, run.step / max(1, started.total_steps))
    words = f"  step {run.step:,}/{started.total_steps:,}"
    if started.steps_per_epoch:
        words += f"  epoch {progress.epoch:.2f}"
    words += f"  {units.clock(progress.train_seconds)}"
    if (left := seconds_left(run, pace)) is not None:
        words += f", {units.clock(left)} left"
    length = max(4, width - len(words) - 5)
    filled = round(done * length)
    return _line(
        ("━" * filled, "cyan"), ("─" * (length - filled), "dim"), (f" {int(done * 100):3d}%", "bold"), words
    )


def _training(run: Run, progress: Progress, pace: Pace | None, width: int) -> Iterator[Text]:
    series = run.series
    curve = width - _LABEL - _VALUE
    loss = units.number(series.recent("loss"))
    yield _row("loss", (loss.ljust(_VALUE), "bold"), (sparkline(*series.even("loss"), curve), "cyan"))
    if run.validations:
        last = run.validations[-1]
        yield _row("val", phrases.metrics(last.metrics), (f"  at step {last.step:,}", "dim"))
    step = _row("lr", units.number(series.recent("lr")).ljust(_VALUE))
    for name in ("grad_norm", *series.scalar_names):
        label = name.replace("grad_norm", "grad norm")
        step += _line((f"{label} ", "dim"), f"{units.number(series.recent(name), 3)}   ")
    if progress.skipped_steps:
        step += _line(("skipped ", "dim"), f"{progress.skipped_steps:,}")
    step.rstrip()
    yield step
    if pace:
        speed = phrases.speed(pace.samples, pace.tokens, pace.step_seconds)
        yield _row("speed", f"{speed}, {units.duration(pace.step_seconds)} a step")
    if progress.scaler and run.setting("log.statistics", True):
        steps, scales = series.even("scale")
        scale = units.number(progress.scaler.get("loss_scale"))
        yield _row(
            "scale", (scale.ljust(_VALUE), "bold"), (sparkline(steps, np.log2(scales), curve), "magenta")
        )
        counts = phrases.scaler_counts(progress.scaler)
        shared = not any(worker.scaler for worker in progress.workers)
        if shared and (growth := phrases.steps_to_growth(run, progress.scaler)):
            counts += f", grows in {units.plural(growth, 'step')}"
        yield _row("", counts)
    if window := phrases.window(progress):
        yield _row("el-che", window)


def _workers(
    run: Run, started: Started, progress: Progress, pace: Pace | None, width: int, room: int
) -> Iterator[Text]:
    totals = {worker.rank: worker for worker in progress.workers}
    own_scalers = any(worker.scaler for worker in progress.workers) and run.setting("log.statistics", True)
    header = _line(("rank device  precision " + ("blocks" if run.is_pipeline else "share"), "dim"))
    for part, size in (("compute", 8 - run.is_pipeline), ("data", 5), ("wait", 5), ("sync", 5)):
        header.append(
            (part if part != "wait" or not run.is_pipeline else "idle").rjust(size), PART_STYLES[part]
        )
    yield header.append("   memory" + ("    scale skips grow" if own_scalers else ""), "dim")
    plans = started.workers if len(started.workers) < room else started.workers[: max(1, room - 2)]
    for plan in plans:
        worker = totals.get(plan.rank, WorkerTotals(rank=plan.rank))
        parts = _time_shares(plan, pace)
        if run.is_pipeline:  # a stage that waits for a neighbour is idle, whoever waits least
            parts |= {"wait": parts["wait"] + parts["sync"], "sync": 0.0}
        row = _worker_row(plan, worker, pace, parts, run.is_pipeline)
        yield row + (_own_scaler(run, worker) if own_scalers else _stack(parts, width - _WORKER_COLUMNS - 2))
    if hidden := len(started.workers) - len(plans):
        yield Text(f"     and {hidden} more", "dim")


def _time_shares(plan: WorkerPlan, pace: Pace | None) -> dict[str, float]:
    if pace is None or (own := pace.workers.get(plan.rank)) is None:
        return dict.fromkeys(("compute", "data", "wait", "sync"), 0.0)
    seconds = {"compute": own.compute + own.optimizer, "data": own.data, "wait": own.wait, "sync": own.sync}
    whole = max(pace.step_seconds, sum(seconds.values()))
    return {part: value / whole for part, value in seconds.items()}


def _worker_row(
    plan: WorkerPlan, worker: WorkerTotals, pace: Pace | None, parts: dict[str, float], staged: bool
) -> Text:
    share = worker.share
    if pace and pace.samples and plan.rank in pace.workers:
        share = pace.workers[plan.rank].samples / pace.samples
    return _line(
        f"{plan.rank:>4} {plan.device:<8.8}{plan.precision:<5}",
        ("emul" if plan.emulated else "    ", "dim"),
        (f"{plan.blocks:6}" if staged else f"{share:6.0%}", "bold"),
        f"{parts['compute']:8.0%}{parts['data']:5.0%}{parts['wait']:5.0%}{parts['sync']:5.0%}",
        _memory(worker.memory_bytes, plan.memory_limit_bytes).rjust(9),
    )


def _memory(used: int, limit: int) -> str:
    """In GiB, against the limit, as in 1.2/3.5G."""
    if not limit:
        return units.memory(used)
    return "/".join(f"{size / 2**30:.{int(size < 9.95 * 2**30)}f}" for size in (used, limit)) + "G"


def _stack(parts: dict[str, float], length: int) -> Text:
    bar, done = Text("  "), 0.0
    for part, share in parts.items():
        bar.append("■" * (round((done + share) * length) - round(done * length)), PART_STYLES[part])
        done += share
    return bar


def _own_scaler(run: Run, worker: WorkerTotals) -> Text:
    if not worker.scaler:
        return Text()
    scale = worker.scaler.get("loss_scale", 0)
    shown = units.number(scale) if scale < 1e6 else units.count(scale)
    growth = phrases.steps_to_growth(run, worker.scaler) or units.UNKNOWN
    return Text(f"{shown:>9}{worker.scaler.get('overflow_steps', 0):6.0f}{growth:>5}")


def _footer(run: Run, started: Started, width: int, note_lines: int) -> list[Text]:
    """What is simulated, what the workers gain, and the latest warning with its fix."""
    lines, fix = [], None
    if simulated := phrases.simulated(started):
        lines.append(_line((f"simulated: {simulated}", "italic dim")))
    if run.gain:
        fix = run.gain.fix
        lines.append(_line((run.gain.message, "yellow" if fix else "green")))
    if warnings := [note for note in run.notes if note.severity != "info"]:
        note, fix = warnings[-1], warnings[-1].fix
        words = f"{note.severity}: {Finding.of(note).message}"
        wrapped = [_line(line) for line in textwrap.wrap(words, width, max_lines=note_lines, placeholder="…")]
        wrapped[0].stylize(SEVERITY_STYLES[note.severity], 0, len(note.severity) + 1)
        lines += wrapped
    return [*lines, _line(("try: ", "dim"), (fix, "bold"))] if fix else lines

"""The plain lines that are printed as each event arrives, when output is piped."""

from collections.abc import Iterator

from mpt.runs import phrases, units
from mpt.runs.events import Event, Gain, Note, Started, Starting, Validated
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run
from mpt.runs.timing import recent_pace
from mpt_cli.views.dashboard import seconds_left


def announce(run: Run, event: Event) -> Iterator[str]:
    match event:
        case Starting():
            yield f"start-up: {phrases.PHASES[event.phase]}"
        case Started():
            yield from _started(run, event)
        case Note():
            yield f"{event.severity}: {Finding.of(event).sentence}"
        case Gain():
            yield Finding.of_gain(event).sentence
        case Validated():
            yield f"step {event.step:,}  validation: {phrases.metrics(event.metrics)}"


def _started(run: Run, started: Started) -> Iterator[str]:
    yield f"{run.name}: {phrases.parameters(started)}; {phrases.data(started)}"
    yield f"{units.plural(started.total_steps, 'step')}; {phrases.batch(started)}; {phrases.setup(started)}"
    for plan in started.workers:
        threads = units.plural(plan.threads, "thread")
        facts = plan.device, phrases.precision(plan), threads, phrases.blocks(started, plan)
        yield f"rank {plan.rank}: {', '.join(filter(None, facts))}"
    if simulated := phrases.simulated(started):
        yield f"simulated: {simulated}"
    if started.resumed_from:
        yield f"going on from step {started.step:,}, with the checkpoint {started.resumed_from}"


def progress_line(run: Run) -> str:
    started, progress, series = run.started, run.progress, run.series
    if started is None or progress is None:
        return ""
    parts = [
        f"step {run.step:,}/{started.total_steps:,}",
        f"loss {units.number(series.recent('loss'))}",
        f"lr {units.number(series.recent('lr'))}",
        f"grad norm {units.number(series.recent('grad_norm'), 3)}",
        *(f"{name} {units.number(series.recent(name), 3)}" for name in series.scalar_names),
    ]
    if progress.scaler and run.setting("log.statistics", True):
        scalers = [worker.scaler for worker in progress.workers if worker.scaler] or [progress.scaler]
        parts.append("scale " + "/".join(units.number(scaler.get("loss_scale")) for scaler in scalers))
    if progress.skipped_steps:
        parts.append(f"skipped {progress.skipped_steps:,}")
    if pace := recent_pace(run):
        parts.append(phrases.speed(pace.samples, pace.tokens, pace.step_seconds))
        if len(started.workers) > 1 and pace.samples and not run.is_pipeline:
            samples = [own.samples for rank, own in pace.workers.items() if rank < len(started.workers)]
            parts.append("shares " + "/".join(units.percent(count / pace.samples) for count in samples))
    if window := phrases.window(progress):
        parts.append(window)
    if left := seconds_left(run, pace):
        parts.append(f"{units.clock(left)} left")
    return "  ".join(parts)

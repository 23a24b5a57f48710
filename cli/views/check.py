"""What `mpt check` prints: the plan that the workers settled on."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from mpt.runs import phrases, units
from mpt.runs.events import Compared, Started, WorkerPlan
from mpt.runs.findings.finding import Finding
from mpt.runs.folder import RunFolder
from mpt.runs.load import load_run
from mpt.runs.run import Run
from mpt_cli.views.samples import sample_sections
from mpt_cli.views.terminal import facts, findings_list, heading, make_console, show, table, text

_WORKER_COLUMNS = (
    "A worker's rank is its number. It starts with that many samples of each batch, and takes at most a "
    "micro-batch in one pass. Loaders are processes that fetch its data."
)
_COSINES = (
    "A cosine of 1 means that the gradient points the same way as fp32's. precision.mode: auto passes over "
    "a precision that is too far from that."
)


def print_plan(folder: RunFolder) -> None:
    show(make_console(), *_plan(load_run(folder.path)))


def _plan(run: Run) -> Iterator[RenderableType]:
    yield text(f'Dry run of the job "{run.name}"', "bold")
    if started := run.started:
        yield facts(_overview(run, started))
        yield heading("Workers")
        yield from _workers(started)
    yield from sample_sections(run.samples)
    for _, compared in sorted(run.comparisons.items()):
        yield heading(f"One batch in each precision, on rank {compared.rank}")
        yield from _comparison(compared)
        yield text(_COSINES, "dim")
        yield text("Training may start on another batch, so its first loss may differ from these.", "dim")
    if run.notes:
        yield heading("Notes")
        yield findings_list(map(Finding.of, run.notes))


def _overview(run: Run, started: Started) -> Iterator[tuple[str, str]]:
    yield "model", phrases.parameters(started)
    yield "data", phrases.data(started)
    per_epoch = f" (an epoch is {started.steps_per_epoch:,})" if started.steps_per_epoch else ""
    yield "length", units.plural(started.total_steps, "step") + per_epoch
    yield "batch", phrases.batch(started)
    yield "workers", phrases.setup(started)
    yield "simulated", phrases.simulated(started)
    if len(run.series):
        loss, norm = (units.number(run.series.recent(name)) for name in ("loss", "grad_norm"))
        skipped = "; skipped, as it was not finite" if run.series.recent("skipped") else ""
        yield "first step", f"loss {loss}, gradient norm {norm}{skipped}"


def _workers(started: Started) -> Iterator[RenderableType]:
    several_hosts = len({plan.host for plan in started.workers}) > 1
    rows = [
        [
            str(plan.rank),
            f"{plan.host}/{plan.device}" if several_hosts else plan.device,
            phrases.precision(plan),
            *map(str, (plan.share, _micro_batch(plan), plan.threads, plan.loader_workers)),
        ]
        for plan in started.workers
    ]
    yield table(["rank", "device", "precision", "samples", "micro-batch", "threads", "loaders"], rows, left=3)
    yield text(_WORKER_COLUMNS, "dim")
    yield ""
    yield facts((f"rank {plan.rank}", choice(plan)) for plan in started.workers)


def _micro_batch(plan: WorkerPlan) -> str:
    tokens = plan.micro_batch_tokens and units.plural(plan.micro_batch_tokens, "token")
    return ", ".join(str(limit) for limit in (plan.micro_batch_size, tokens) if limit) or "all"


def choice(plan: WorkerPlan) -> str:
    """A worker's hardware, why it has its precision, and what its fast path does."""
    precision = plan.precision_reason and f"{plan.precision}: {plan.precision_reason}"
    fast_path = ", ".join(plan.fast_path)
    fast_path = fast_path and (
        "The fast path skips needless work, and gave the model's own loss. "
        f"Its parts here, which the manual explains under Fast path: {fast_path}."
    )
    return "\n".join(filter(None, (plan.hardware, precision, fast_path)))


def _comparison(compared: Compared) -> Iterator[RenderableType]:
    rows = [
        [
            f"{trial.precision} (emulated)" if trial.emulated else trial.precision,
            units.duration(trial.seconds),
            units.memory(trial.memory_bytes),
            "not finite" if trial.loss is None else units.number(trial.loss, 6),
            units.number(trial.loss_difference, 2),
            _cosine(trial.gradient_cosine),
        ]
        for trial in compared.trials
    ]
    yield table(["precision", "time", "memory", "loss", "relative loss error", "gradient cosine"], rows)
    for trial in compared.trials:
        if trial.worst_modules:
            worst = ", ".join(
                f"{name or '(model)'} {_cosine(cosine)}" for name, cosine in trial.worst_modules
            )
            yield Text.assemble(
                (f"modules with the lowest cosines in {trial.precision}: ", "dim"), text(worst)
            )


def _cosine(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.5f}"

"""The facts of a run in words, shared by the terminal and the HTML report."""

import shlex
from collections.abc import Mapping

from mpt.runs import units
from mpt.runs.events import Progress, Started, WorkerPlan, WorkerTotals
from mpt.runs.run import Run

PHASES = {
    "imports": "starting the workers",
    "data": "reading the data",
    "model": "loading the model",
    "memory": "planning memory",
    "weights": "preparing the weights",
    "trials": "checking in trial passes",
    "build": "building the trainer",
}


def phase(run: Run) -> str:
    """Return what the workers of the latest launch are doing to start."""
    current = run.starting and (not run.launched or run.starting.time >= run.launched.time)
    return PHASES[run.starting.phase if run.starting and current else "imports"]


def startup(started: Started) -> str:
    """Return where the time of a start-up went."""
    return ", ".join(f"{name} {units.duration(seconds)}" for name, seconds in started.phase_seconds.items())


def blocks(started: Started, plan: WorkerPlan) -> str:
    """Return a worker's part of the model, or nothing where it holds all of it."""
    if plan.streamed_blocks:
        return f"streams {plan.streamed_blocks} of {units.plural(plan.blocks, 'block')}"
    return units.plural(plan.blocks, "block") if started.sharding == "pipeline" else ""


def status(run: Run) -> str:
    return "dead" if run.dead else run.status


def outcome(run: Run) -> str:
    """How far it got, and in how long."""
    if run.started is None:
        return "training has not started" if run.status == "running" else "training never started"
    total = run.started.total_steps
    text = units.plural(total, "step") if run.step == total else f"{run.step:,} of {total:,} steps"
    if run.progress:
        text += f" in {units.duration(run.progress.train_seconds)}"
        if run.progress.skipped_steps:
            text += f", {run.progress.skipped_steps:,} skipped"
    return text


def setup(started: Started) -> str:
    settings = {"sharding": started.sharding, "offload": started.offload}
    memory = "".join(f", {key}: {value}" for key, value in settings.items() if value != "none")
    if len(started.workers) == 1:
        return "1 worker" + memory
    if started.sharding == "pipeline":
        return f"a pipeline of {' + '.join(str(plan.blocks) for plan in started.workers)} blocks"
    return f"{len(started.workers)} workers, policy {started.policy}, synced through {started.link}{memory}"


def peak_memory(plan: WorkerPlan, totals: WorkerTotals) -> str:
    limit = f" of {units.memory(plan.memory_limit_bytes)}" if plan.memory_limit_bytes else ""
    return units.memory(totals.peak_memory_bytes) + limit


def batch(started: Started) -> str:
    if started.train_samples and started.train_samples < started.batch_size:
        return f"all {units.plural(started.train_samples, 'sample')} in each step"
    text = f"{started.batch_size:,} samples a step"
    shares = [plan.share for plan in started.workers]
    if len(shares) > 1 and sum(shares) == started.batch_size:
        return f"{text}, split {' + '.join(map(str, shares))} at first"
    return text


def parameters(started: Started) -> str:
    text = f"{units.count(started.parameters)} parameters"
    if started.trainable_parameters != started.parameters:
        text += f", {units.count(started.trainable_parameters)} trainable"
    return text + (", with images in channels_last layout" if started.channels_last else "")


def data(started: Started) -> str:
    size = started.train_samples
    text = "a training stream" if size is None else units.plural(size, "training sample")
    return text + (f", {started.val_samples:,} for validation" if started.val_samples else "")


def precision(plan: WorkerPlan) -> str:
    return f"{plan.precision} (emulated)" if plan.emulated else plan.precision


def simulated(started: Started) -> str:
    """What is rehearsed and not real, or nothing."""
    parts = [
        f"rank {plan.rank} slowdown {plan.slowdown:g}×" for plan in started.workers if plan.slowdown != 1
    ]
    if len(parts) > 2:
        parts = [f"slowdown on {len(parts)} workers"]
    if started.sync_delay:
        parts.append(f"sync_delay {units.duration(started.sync_delay)}")
    return ", ".join(parts)


def metrics(values: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{name.removeprefix('val_')} {units.metric(name, value)}" for name, value in values.items()
    )


def averaged_over(run: Run) -> str:
    """What the run's training loss is a mean of, or nothing where it is the last row's own."""
    rows, unit = run.train_loss_rows, "window" if run.started and run.started.policy == "el-che" else "step"
    return f", the mean of the last {units.plural(rows, unit)}" if rows > 1 else ""


def speed(samples: float, tokens: float | None, seconds: float) -> str:
    if seconds <= 0:
        return units.UNKNOWN
    text = f"{units.count(samples / seconds)} samples/s"
    return text + (f", {units.count(tokens / seconds)} tokens/s" if tokens else "")


def scaler_counts(scaler: Mapping[str, float]) -> str:
    return ", ".join(
        units.plural(scaler.get(key, 0), noun)
        for key, noun in (
            ("overflow_steps", "overflow"),
            ("num_scale_increases", "increase"),
            ("num_scale_decreases", "decrease"),
        )
    )


def scalers(progress: Progress) -> list[tuple[str, str]]:
    """The state of the one scaler, or of each worker's own, with a label."""
    own = {f"scale {worker.rank}": worker.scaler for worker in progress.workers if worker.scaler}
    return [
        (label, f"{units.number(scaler.get('loss_scale'))}; {scaler_counts(scaler)}")
        for label, scaler in (own or {"loss scale": progress.scaler or {}}).items()
        if scaler
    ]


def steps_to_growth(run: Run, scaler: Mapping[str, float]) -> int | None:
    """None where the scale cannot grow."""
    interval = run.started.growth_interval if run.started else None
    if not interval or run.setting("precision.scaler.strategy") == "fixed":
        return None
    return interval - int(scaler.get("steps_since_increase", 0)) % interval


def window(progress: Progress) -> str:
    """El Che's state, or nothing under another policy."""
    if progress.anchor is None:
        return ""
    parts = [f"anchor {progress.anchor}"]
    if progress.drift is not None:
        parts.append(f"drift {units.number(progress.drift, 2)}")
    if progress.effective_batch is not None:
        parts.append(f"effective batch {progress.effective_batch:,.0f}")
    if progress.window_samples is not None:
        parts.append(f"{units.count(progress.window_samples)} samples a sync")
    return ", ".join(parts)


def provenance(run: Run) -> list[tuple[str, str]]:
    """Hardware, versions and the user's commit."""
    facts = []
    if hardware := dict.fromkeys(plan.hardware for plan in run.plans.values()):
        facts.append(("hardware", "; ".join(hardware)))
    if launched := run.launched:
        if launched.versions:
            facts.append(("versions", ", ".join(f"{name} {v}" for name, v in launched.versions.items())))
        if launched.git_commit:
            dirty = ", with uncommitted changes" if launched.git_dirty else ""
            facts.append(("code", f"git {launched.git_commit[:12]}{dirty}"))
    if run.launches > 1:
        facts.append(("resumed", units.plural(run.launches - 1, "time")))
    return facts


def resume_command(run: Run) -> str | None:
    """The command that goes on with a run that was interrupted, or failed after a checkpoint."""
    if run.status in ("running", "completed") or not (run.saves or run.status == "interrupted"):
        return None
    return shlex.join(["mpt", "train", "--resume", str(run.folder.path)])

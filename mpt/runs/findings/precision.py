"""Rules about fp16 over a whole run. The workers' own diagnosis of single steps arrives as notes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mpt.runs import units
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run

_FREQUENT = 0.05


def with_settled_scale(run: Run, finding: Finding) -> Finding:
    """Add where the scale settled to an overflow warning, which was given before that was known."""
    if finding.code != "epoch-overflows" or not (run.progress and run.progress.scaler):
        return finding
    scale = run.progress.scaler["loss_scale"]
    if scale >= run.setting("precision.scaler.initial_scale", 65536):
        return finding
    return replace(finding, fix=f"precision.scaler.initial_scale={scale:.10g}")


def overflows(run: Run) -> Iterator[Finding]:
    progress, series = run.progress, run.series
    if progress is None or not progress.scaler or not progress.skipped_steps or not len(series):
        return
    skipped, scales, steps = series["skipped"], series["scale"], series["step"]
    floor = run.setting("precision.scaler.min_scale", 1)
    fixed = run.setting("precision.scaler.strategy") == "fixed"
    at_floor = (scales[1:] <= floor) & (scales[:-1] <= floor) & (skipped[1:] > 0)
    if not fixed and at_floor.sum() >= 3:
        step = int(steps[1:][at_floor][0])
        message = (
            f"From step {step:,}, steps overflow with the loss scale at its floor of {units.number(floor)}."
        )
        fix = "precision.scaler.min_scale=1" if floor > 1 else _use_bf16(run)
        yield Finding("warning", "scale-at-floor", message, fix, step=step)
        return
    clean = np.flatnonzero(skipped == 0)
    settling = 0 if fixed else int(skipped[: clean[0] if len(clean) else None].sum())
    lost = progress.skipped_steps - settling
    share = lost / max(1, progress.scaler.get("total_steps", run.step))
    if lost < 8 or share < _FREQUENT:
        return
    interval = (run.started.growth_interval if run.started else None) or 2000
    if fixed:
        why, fix = "The fixed scale is too high for these gradients", "precision.scaler.strategy=dynamic"
    elif progress.scaler.get("num_scale_increases", 0) >= lost / 2 and interval < 2000:
        why = f"The scale grows back into overflow after every {units.plural(interval, 'clean step')}"
        fix = "precision.scaler.growth_interval=2000"
    else:
        why, fix = "The gradients vary by more than fp16 can hold", _use_bf16(run)
    message = (
        f"{lost:,} steps ({share:.0%}) overflowed and were skipped, so their samples taught nothing. {why}."
    )
    cost = share * progress.train_seconds
    yield Finding("warning", "frequent-overflows", message, fix, cost_seconds=cost, evidence={"share": share})


def _use_bf16(run: Run) -> str:
    """The overrides that switch to bf16. A worker's own precision outranks precision.mode."""
    workers = run.setting("distributed.workers")
    own = [worker.get("precision") for worker in workers] if isinstance(workers, list) else []
    keys = [f"distributed.workers.{index}.precision" for index, name in enumerate(own) if name == "fp16"]
    if not keys or None in own:
        keys.append("precision.mode")
    return " ".join(f"{key}=bf16" for key in keys)

"""The contents of report.json, for one run or a comparison of several."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from mpt.runs import compare, timing
from mpt.runs.events import WorkerTotals
from mpt.runs.findings import find_all
from mpt.runs.reader import FORMAT
from mpt.runs.run import Run

_TOTALS = ("train_seconds", "startup_seconds", "validation_seconds", "checkpoint_seconds")
_WINDOW = ("anchor", "drift", "effective_batch", "window_samples")


def strict_json(value: object) -> str:
    return to_json(value, indent=2, inf_nan_mode="null", fallback=str).decode()


def build_report(run: Run) -> dict[str, Any]:
    started, progress, launched = run.started, run.progress, run.launched
    seconds = progress.train_seconds if progress else 0.0
    samples = progress.samples if progress else 0
    tokens = progress.tokens if progress else None
    best = run.best_validation(
        run.setting("checkpoint.best.metric", "val_loss"), run.setting("checkpoint.best.mode", "min")
    )
    return {
        "format": FORMAT,
        "name": run.name,
        "status": run.status,
        "dead": run.dead,
        "exit_status": run.ended.exit_status if run.ended else None,
        "error": _error(run),
        "policy": started.policy if started else run.setting("distributed.policy"),
        "link": started.link if started else None,
        "sharding": started.sharding if started else None,
        "offload": started.offload if started else None,
        "step_bytes": started.step_bytes if started else None,
        "steps": run.step,
        "total_steps": started.total_steps if started else None,
        "skipped_steps": progress.skipped_steps if progress else 0,
        "epochs": progress.epoch if progress else 0.0,
        "batch_size": started.batch_size if started else None,
        "samples": samples,
        "tokens": tokens,
        **{name: getattr(progress, name, 0.0) for name in _TOTALS},
        "startup_phases": started.phase_seconds if started else {},
        "wall_seconds": timing.wall_seconds(progress) if progress else 0.0,
        "samples_per_second": samples / seconds if seconds else 0.0,
        "tokens_per_second": tokens / seconds if tokens and seconds else None,
        "initial": run.initial.metrics if run.initial else None,
        "final": run.final_metrics,
        "best": {"step": best.step, **best.metrics} if best else None,
        "scaler": _scaler(progress.scaler) if progress else None,
        "el_che": (
            {name: getattr(progress, name) for name in _WINDOW}
            if progress and progress.anchor is not None
            else None
        ),
        "gain": {"ratio": run.gain.ratio, "alone_rank": run.gain.alone_rank, "fix": run.gain.fix}
        if run.gain
        else None,
        "simulated": {
            "slowdown": {str(rank): plan.slowdown for rank, plan in run.plans.items() if plan.slowdown != 1},
            "sync_delay": started.sync_delay if started else 0.0,
        },
        "model": started
        and {
            "parameters": started.parameters,
            "trainable_parameters": started.trainable_parameters,
            "channels_last": started.channels_last,
            "origin": started.model_origin,
        },
        "workers": [_worker(run, totals) for totals in run.workers],
        "ranges": [asdict(sample) for _, sample in sorted(run.ranges.items())],
        "launches": run.launches,
        "versions": launched.versions if launched else {},
        "git": (
            {"commit": launched.git_commit, "dirty": launched.git_dirty}
            if launched and launched.git_commit
            else None
        ),
        "findings": [asdict(finding) | {"message": finding.sentence} for finding in find_all(run)],
    }


def build_comparison(runs: Sequence[Run]) -> dict[str, Any]:
    reached = compare.time_to_loss(runs)
    return {
        "format": FORMAT,
        "runs": [{"folder": str(run.folder.path)} | build_report(run) for run in runs],
        "config_differences": compare.config_differences(runs),
        "time_to_loss": asdict(reached) if reached else None,
    }


def _worker(run: Run, totals: WorkerTotals) -> dict[str, Any]:
    progress, plan = run.progress, run.plans[totals.rank]
    return {
        **asdict(plan),
        **asdict(totals),
        "memory_bytes": plan.memory_limit_bytes or totals.memory_bytes,  # release 0.1 recorded no limit
        "peak_bytes": totals.peak_memory_bytes,
        "current_memory_bytes": totals.memory_bytes,
        "share": totals.samples / progress.samples if progress and progress.samples else 0.0,
        "scaler": _scaler(totals.scaler),
        "active": bool(run.started and totals.rank < len(run.started.workers)),
        "seconds": timing.breakdown(progress, totals) if progress else dict.fromkeys(timing.PART_NAMES, 0.0),
    }


def _scaler(statistics: dict[str, float] | None) -> dict[str, float] | None:
    if statistics is None:
        return None
    return {name: value if name == "loss_scale" else int(value) for name, value in statistics.items()}


def _error(run: Run) -> dict[str, Any] | None:
    if run.ended is None or run.ended.status not in ("failed", "diverged"):
        return None
    return {"message": run.ended.message, "rank": run.ended.rank, "traceback": run.ended.traceback}

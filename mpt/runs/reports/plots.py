"""The plots of the HTML report, as data for assets/report.js."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mpt.runs.compare import smoothed_loss, validation_curve
from mpt.runs.run import Run
from mpt.runs.series import thin
from mpt.runs.timing import slices

TIMELINE_PARTS = ("compute", "optimizer", "data", "wait", "sync")
_DETAILED, _PLAIN = 2000, 400  # buckets; each gives two points
_MOST_EXTRA_PLOTS = 12

Style = Literal["line", "faint", "dotted", "marks", "stepped", "area"]


@dataclass
class Curve:
    label: str
    x: list[float]
    y: list[float]
    style: Style
    color: str  # the name of a variable in report.css


@dataclass
class Plot:
    title: str
    x: Literal["step", "seconds"]
    curves: list[Curve] = field(default_factory=list)
    y: Literal["linear", "log", "log2", "share", "from zero"] = "linear"


def curve(
    label: str,
    x: Sequence[float] | np.ndarray,
    y: Sequence[float | None] | np.ndarray,
    style: Style = "line",
    color: int | str = 0,
    buckets: int = _PLAIN,
) -> Curve:
    xs, ys = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    known = np.isfinite(xs) & np.isfinite(ys)
    xs, ys = xs[known], ys[known]
    kept = thin(xs, ys, buckets)
    name = f"c{color % 8}" if isinstance(color, int) else color
    return Curve(label, xs[kept].round(4).tolist(), [float(f"{v:.6g}") for v in ys[kept]], style, name)


def training_plots(run: Run) -> list[Plot]:
    series = run.series
    steps = series["step"]
    smooth, validated = smoothed_loss(run), validation_curve(run)
    plots = [
        _loss_plot(
            f"Loss by {title}",
            axis,
            [
                curve("each step", series[axis], series["loss"], "faint", buckets=_DETAILED),
                curve("smoothed", smooth[index], smooth[2]),
                curve("validation", validated[index], validated[2], "dotted", 1),
            ],
        )
        for index, (title, axis) in enumerate(_AXES)
    ]
    plots += [
        Plot("Learning rate", "step", [curve("lr", steps, series["lr"], color=2)], "from zero"),
        _loss_plot(
            "Gradient norm", "step", [curve("norm", steps, series["grad_norm"], "line", 3, _DETAILED)]
        ),
    ]
    return _drawable([*plots, _scale_plot(run), *list(_metric_plots(run))[:_MOST_EXTRA_PLOTS]])


_AXES: tuple[tuple[str, Literal["step", "seconds"]], ...] = (("step", "step"), ("training time", "seconds"))


def _loss_plot(title: str, axis: Literal["step", "seconds"], curves: list[Curve]) -> Plot:
    """On a log scale where a linear one would flatten all but the start, or all but a spike."""
    values = [value for each in curves for value in each.y]
    wide = bool(values) and min(values) > 0 and max(values) > 8 * np.median(values)
    return Plot(title, axis, curves, "log" if wide else "linear")


def _scale_plot(run: Run) -> Plot:
    steps, scales, skipped = run.series["step"], run.series["scale"], run.series["skipped"] > 0
    own: dict[int, list[tuple[float, float]]] = {}
    for event in run.history:
        for worker in event.workers:
            if worker.scaler:
                own.setdefault(worker.rank, []).append((event.step, worker.scaler["loss_scale"]))
    curves = [curve("lowest" if own else "scale", steps, scales, "stepped", 5, _DETAILED)]
    for rank, rows in own.items() if len(own) > 1 else ():
        own_steps, own_scales = np.array(rows).T
        curves.append(curve(f"rank {rank}", own_steps, own_scales, "stepped", rank))
    curves.append(curve("overflow", steps[skipped], scales[skipped], "marks", "error"))
    return Plot("Loss scale", "step", curves, "log2")


def _metric_plots(run: Run) -> Iterator[Plot]:
    for name in dict.fromkeys(name for event in run.validations for name in event.metrics):
        steps, _, values = validation_curve(run, name)
        if name != "val_loss" and len(steps) > 1:
            yield Plot(name, "step", [curve(name, steps, values, "dotted", 1)])
    for name in run.series.scalar_names:
        yield Plot(name, "step", [curve(name, run.series["step"], run.series[name], color=5)])


def worker_plots(run: Run) -> list[Plot]:
    history = run.history
    steps = [event.step for event in history]
    buckets = max(20, _PLAIN // max(1, len(run.plans)))

    def by_rank(name: str, unit: float = 1) -> list[Curve]:
        values = [
            {worker.rank: getattr(worker, name) / unit for worker in event.workers} for event in history
        ]
        return [
            curve(f"rank {rank}", steps, [row.get(rank) for row in values], "line", rank, buckets)
            for rank in run.plans
        ]

    paces = slices(history, 100)
    speeds = [pace.samples / pace.step_seconds for pace in paces]
    ends = [pace.first_step + pace.steps for pace in paces]
    return _drawable(
        [
            Plot("Share of the samples", "step", by_rank("share") if len(run.plans) > 1 else [], "share"),
            Plot("Samples a second", "step", [curve("all workers", ends, speeds, color=2)], "from zero"),
            Plot(
                "Anchor",
                "step",
                [curve("anchor", steps, [e.anchor for e in history], "stepped", 4)],
                "from zero",
            ),
            Plot("Drift", "step", [curve("drift", steps, [e.drift for e in history], color=3)], "from zero"),
            Plot("Memory, MiB", "step", by_rank("memory_bytes", 2**20), "from zero"),
        ]
    )


def timelines(run: Run) -> list[Plot]:
    """For each worker, the share of its time that went to each part, as the run went on."""
    paces = slices(run.history, max(10, min(len(run.history) // 4, 240 // max(2, len(run.plans)))))
    if not paces:
        return []
    edges = run.history[0].train_seconds + np.cumsum([0, *(pace.seconds for pace in paces)])
    plots = []
    for rank, plan in run.plans.items():
        seconds = np.array(
            [[getattr(p.workers.get(rank), part, 0) for part in TIMELINE_PARTS] for p in paces]
        )
        shares = seconds / np.maximum(seconds.sum(axis=1), [pace.step_seconds for pace in paces])[:, None]
        shares = np.vstack([shares, shares[-1]]).round(3)
        curves = [curve(part, edges, shares[:, i], "area", part) for i, part in enumerate(TIMELINE_PARTS)]
        plots.append(Plot(f"Rank {rank}: {plan.device}, {plan.precision}", "seconds", curves, "share"))
    return plots


def comparison_plots(runs: Sequence[Run], labels: Sequence[str]) -> list[Plot]:
    buckets = max(20, min(_PLAIN, 3000 // len(runs)))

    def overlay(title: str, index: int, rows: list[tuple[np.ndarray, ...]], style: Style = "line") -> Plot:
        curves = [curve(labels[i], row[index], row[-1], style, i, buckets) for i, row in enumerate(rows)]
        return _loss_plot(title, _AXES[index][1], curves)

    smooth: list[tuple[np.ndarray, ...]] = [smoothed_loss(run) for run in runs]
    validated: list[tuple[np.ndarray, ...]] = [validation_curve(run) for run in runs]
    plots = [overlay(f"Smoothed loss by {axis}", i, smooth) for i, (axis, _) in enumerate(_AXES)]
    plots += [
        overlay(f"Validation loss by {axis}", i, validated, "dotted") for i, (axis, _) in enumerate(_AXES)
    ]
    for title, name in (("Learning rate", "lr"), ("Gradient norm", "grad_norm"), ("Loss scale", "scale")):
        plots.append(overlay(title, 0, [(run.series["step"], run.series[name]) for run in runs]))
    return _drawable(plots)


def _drawable(plots: list[Plot]) -> list[Plot]:
    for plot in plots:
        plot.curves = [each for each in plot.curves if each.x]
    return [plot for plot in plots if plot.curves]

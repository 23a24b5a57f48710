"""The HTML reports: one file each, that needs no network."""

import math
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2
import yaml
from markupsafe import Markup
from pydantic_core import to_json

from mpt.runs import compare, phrases, timing, units
from mpt.runs.findings import find_all
from mpt.runs.reports import plots
from mpt.runs.reports.confusion import confusion_rows
from mpt.runs.reports.previews import load_previews
from mpt.runs.run import Run

_MOST_MODULES = 24
_FP16_MAX = 65504.0
_FP16_BITS = 40  # from the least subnormal, 2**-24, to 2**16


def run_page(run: Run) -> str:
    progress = run.progress
    confusion = final.confusion if (final := run.final_validation) else None
    return _render(
        "run.html",
        title=run.name,
        run=run,
        tiles=list(_tiles(run)),
        findings=find_all(run),
        facts=[(label, value) for label, value in _facts(run) if value],
        workers=[
            (run.plans[worker.rank], worker, timing.breakdown(progress, worker))
            for worker in run.workers
            if progress
        ],
        wall_seconds=timing.wall_seconds(progress) if progress else 0,
        headroom=list(_headroom(run)),
        confusion=list(confusion_rows(confusion)) if confusion else [],
        answers=_answers(run),
        previews=load_previews(run),
        config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True) if run.config else "",
        plots={
            "training": plots.training_plots(run),
            "timelines": plots.timelines(run),
            "workers": plots.worker_plots(run),
        },
    )


def comparison_page(runs: Sequence[Run]) -> str:
    labels = compare.labels(runs)
    return _render(
        "comparison.html",
        title=f"{len(runs)} runs compared",
        labels=labels,
        results=compare.result_rows(runs),
        differences=compare.difference_rows(runs),
        plots={"training": plots.comparison_plots(runs, labels)},
    )


def _render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_function"] = lambda value, **_: to_json(value).decode()
    return environment.get_template(template).render(
        inline=lambda name: Markup(_asset(name)),
        units=units,
        phrases=phrases,
        parts=timing.PART_NAMES,
        **context,
    )


def _asset(name: str) -> str:
    return resources.files("mpt.runs.reports").joinpath("assets", name).read_text(encoding="utf-8")


def _tiles(run: Run) -> Iterator[tuple[str, str]]:
    for name, value in list(run.final_metrics.items())[:10]:
        if value is not None:
            mean = phrases.averaged_over(run) if name == "train_loss" else ""
            before = run.initial.metrics.get(name) if run.initial else None
            origin = "" if before is None else f", from {units.metric(name, before)}"
            yield name.replace("_", " ") + mean + origin, units.metric(name, value)
    if (progress := run.progress) and progress.train_seconds:
        if progress.tokens:
            yield "tokens/s", units.count(progress.tokens / progress.train_seconds)
        yield "samples/s", units.count(progress.samples / progress.train_seconds)
        if progress.scaler:
            yield "loss scale", units.number(progress.scaler.get("loss_scale"))
    if run.gain:
        yield f"rank {run.gain.alone_rank} alone", f"{run.gain.ratio:.2f}×"


def _answers(run: Run) -> list[tuple[Any, ...]]:
    """Each held-out prompt, with the model's answer before training and after it, where it gave one."""
    before, after = (
        {answer.prompt: answer for answer in event.answers} if event else {}
        for event in (run.answers_before, run.answers_after)
    )
    return [
        (answer, *(side[prompt].text if prompt in side else None for side in (before, after)))
        for prompt, answer in (before | after).items()
    ]


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    if started := run.started:
        yield "model", phrases.parameters(started)
        yield "data", phrases.data(started)
        yield "batch", phrases.batch(started)
        for plan in started.workers:
            reason = f": {plan.precision_reason}" if plan.precision_reason else ""
            parts = plan.device, phrases.blocks(started, plan), phrases.precision(plan) + reason
            yield f"rank {plan.rank}", ", ".join(filter(None, parts))
        yield "start-up", phrases.startup(started)
    if progress := run.progress:
        yield "el-che", phrases.window(progress)
        yield from phrases.scalers(progress)
    yield from phrases.provenance(run)


def _headroom(run: Run) -> Iterator[dict[str, Any]]:
    """For each fp16 worker, its modules that come closest to either end of the range."""
    for rank, sample in sorted(run.ranges.items()):
        peak = {
            m.module: max(_magnitude(m.activation_max), _magnitude(m.gradient_max)) for m in sample.modules
        }
        highest = sorted(sample.modules, key=lambda m: -peak[m.module])
        flushing = sorted((m for m in sample.modules if m.flushed > 0.01), key=lambda m: -m.flushed)
        shown = set(list(dict.fromkeys(m.module for m in flushing[:8] + highest))[:_MOST_MODULES])
        rows = [
            {"name": m.module, "flushed": m.flushed, "bars": [_bar(m.activation_max), _bar(m.gradient_max)]}
            for m in sample.modules
            if m.module in shown
        ]
        yield {"rank": rank, "sample": sample, "rows": rows}


def _magnitude(peak: float | None) -> float:
    return math.inf if peak is None else peak


def _bar(peak: float | None) -> dict[str, Any]:
    if peak is None:
        return {"width": 0, "label": units.UNKNOWN, "tight": False}
    if peak <= 0:
        return {"width": 0, "label": "all zero", "tight": False}
    room = _FP16_MAX / peak
    width = min(1, max(0.01, 1 - math.log2(room) / _FP16_BITS))
    label = f"{units.count(room)}×" if room >= 1 else "overflows"
    return {"width": round(100 * width, 1), "label": label, "tight": room < 4}

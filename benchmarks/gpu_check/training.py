"""The check that trains with `mpt train` and with a plain loop, and compares result, speed and memory."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Literal

from benchmarks.gpu_check.recipe import Recipe, Trained
from benchmarks.gpu_check.session import CommandFailed, Result, Session
from mpt.runs.load import load_run

SPEED_TARGET = 0.98
# Between the two loss curves, as a share of the first loss. GPU kernels sum in no fixed order, so two runs
# of one loop drift apart too.
TOLERANCES = {"fp32": 0.01, "bf16": 0.03, "fp16": 0.03}
LEAST_FALL = 0.1  # of the plain loop's loss. A flat curve would agree with a loop that learns nothing


@dataclass(frozen=True)
class Training:
    """`workers` take a card each, and share cards where there are too few. `all` is one on every card.

    `precision: half` is bf16 where every card has it, otherwise fp16. `overrides` go to mpt alone.
    """

    model: Literal["llama", "half_frozen_llama", "resnet"]
    precision: Literal["fp32", "bf16", "fp16", "half"]
    workers: int | Literal["all"] = 1
    overrides: tuple[str, ...] = ()
    one_card: bool = False  # keep the workers on the first card, even where there are more

    def __call__(self, session: Session) -> Result:
        precision: str = self.precision
        if precision == "half":
            precision = next(name for name in ("bf16", "fp16", "fp32") if name in session.precisions)
        if precision not in session.precisions:
            return Result("skipped", f"a device has no {precision} arithmetic")
        if self.workers == "all" and len(session.devices) < 2:
            return Result("skipped", "there is one card")
        cards = session.devices[:1] if self.one_card else session.devices
        count = len(cards) if self.workers == "all" else self.workers
        devices = tuple(cards[rank % len(cards)] for rank in range(count))
        recipe = Recipe.of(self.model, precision, devices, session.rehearsal)
        ours, link = _train_with_mpt(session, recipe, self.overrides)
        # NCCL, and so DDP, takes one worker a card.
        plain_recipe = dataclasses.replace(recipe, devices=tuple(dict.fromkeys(devices)))
        try:
            plain = _train_plainly(session, plain_recipe)
        except CommandFailed as failure:
            return Result("failed", f"mpt trained, but the plain loop {failure}", output=failure.output)
        result = compare(ours, plain, TOLERANCES[precision], alone=count == 1)
        result.figures |= {"precision": precision, "devices": devices, "link": link}
        return result


def compare(ours: Trained, plain: Trained, tolerance: float, alone: bool) -> Result:
    """Only the result can fail. Speed depends on what else the machine is doing, so it is reported."""
    gaps = [abs(a - b) / plain.losses[0] for a, b in zip(ours.losses, plain.losses, strict=True)]
    gap = max(gaps) if all(map(math.isfinite, gaps)) else math.inf
    speed = ours.steps_per_second / plain.steps_per_second
    summary = (
        f"losses within {gap:.2%} (limit {tolerance:.0%}); {speed:.2f}× the speed"
        f"{f' (target {SPEED_TARGET}×)' if alone and speed < SPEED_TARGET else ''}; "
        f"peak {ours.peak_bytes / 2**20:.0f} MiB for {plain.peak_bytes / 2**20:.0f}"
    )
    figures = {
        "loss_gap": gap,
        "speed_ratio": speed,
        **{
            name: {
                "losses": [round(loss, 4) for loss in run.losses],
                "steps_per_second": run.steps_per_second,
                "peak_bytes": run.peak_bytes,
            }
            for name, run in (("mpt", ours), ("plain", plain))
        },
    }
    if not plain.losses[-1] < (1 - LEAST_FALL) * plain.losses[0]:
        return Result(
            "failed", f"the plain loop's loss did not fall, so this shows nothing: {summary}", figures
        )
    return Result("passed" if gap <= tolerance else "failed", summary, figures)


def _train_with_mpt(session: Session, recipe: Recipe, overrides: tuple[str, ...]) -> tuple[Trained, str]:
    config, folder = session.new_path(".yaml"), session.new_path()
    config.write_text(json.dumps(recipe.mpt_config()))
    session.mpt("train", config, *overrides, "--run-dir", folder, limit=150)
    run, report = load_run(folder), json.loads((folder / "report.json").read_text())
    for weights in folder.rglob("*.safetensors"):  # a gigabyte for each run
        weights.unlink()
    peak = max(worker["peak_memory_bytes"] for worker in report["workers"])
    return Trained(run.series["loss"].tolist(), run.series["seconds"].tolist(), peak), report["link"]


def _train_plainly(session: Session, recipe: Recipe) -> Trained:
    if recipe not in session.baselines:
        out = session.new_path(".json")
        session.python("-m", "benchmarks.gpu_check.plain_loop", json.dumps(dataclasses.asdict(recipe)), out)
        session.baselines[recipe] = Trained(**json.loads(out.read_text()))
    return session.baselines[recipe]

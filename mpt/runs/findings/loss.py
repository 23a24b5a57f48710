"""Rules about the loss: spikes in training, and validation that gets worse."""

from collections.abc import Iterator

import numpy as np

from mpt.runs import units
from mpt.runs.events import Severity
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run

_BLOCK = 25
_LOOKBACK = 4
_WORSE = 0.1


def loss_spikes(run: Run) -> Iterator[Finding]:
    steps, losses = run.series["step"], run.series["loss"]
    usual = _usual_loss(run, steps)
    if usual is None:
        return
    level, ceiling = usual
    spiked = np.flatnonzero((losses > ceiling) & (run.series["skipped"] == 0))
    if not len(spiked):
        return
    spikes = np.split(spiked, np.flatnonzero(np.diff(spiked) > _BLOCK) + 1)
    rows = max(spikes, key=lambda rows: (losses[rows] - level[rows]).max())
    first, peak = rows[0], rows[np.argmax(losses[rows])]
    # Back at the old level: not one lucky batch, but several in a row.
    calm = losses[peak:] <= (level[first] + ceiling[first]) / 2
    back = np.flatnonzero(np.convolve(calm, np.ones(3), "valid") == 3)
    lost = int(steps[peak + back[0]] - steps[first]) if len(back) else int(steps[-1] - steps[first])
    message = (
        f"The loss spiked at step {steps[peak]:,.0f}, from about {units.number(level[first], 3)} to "
        f"{units.number(losses[peak], 3)}, and "
        + (
            f"took {units.plural(lost, 'step')} to come back."
            if len(back)
            else "had not come back by the last step."
        )
    )
    if len(spikes) > 1:
        message += f" It is the largest of {len(spikes)} spikes."
    # One hard batch that left no mark on the model is no cause for alarm.
    severity: Severity = "warning" if lost > 2 or losses[peak] > 3 * ceiling[first] else "info"
    advice, fix = " One unusual batch is the likely cause, and the model took no harm.", None
    if lost > 2 or not len(back):
        advice, fix = _spike_remedy(run, first, peak)
    cost = lost * run.progress.train_seconds / run.step if run.progress and run.step else None
    evidence = {"peak": float(losses[peak]), "usual": float(level[first]), "steps_lost": lost}
    yield Finding(
        severity, "loss-spike", message + advice, fix, None, int(steps[peak]), cost, evidence=evidence
    )


def _usual_loss(run: Run, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """For each row, the level of the loss before it, and the most that noise explains."""
    even_steps, even = run.series.even("loss")
    blocks = len(even) // _BLOCK
    if blocks < 1:
        return None
    table = even[: blocks * _BLOCK].reshape(blocks, _BLOCK)
    medians = np.median(table, axis=1)
    noise = np.median(np.abs(np.diff(table, axis=1)), axis=1)
    padded = np.pad(noise, (_LOOKBACK - 1, 0), mode="edge")
    noise = np.lib.stride_tricks.sliding_window_view(padded, _LOOKBACK).max(axis=1)
    # Near a loss of zero any hard batch is many times the level, so it must also undo real progress.
    margin = np.maximum.reduce([10 * noise, 0.5 * np.abs(medians), 0.25 * (np.median(even[:5]) - medians)])
    block = np.searchsorted(even_steps[_BLOCK - 1 :: _BLOCK], steps) - 1
    return medians[block], np.where(block >= 0, (medians + margin)[block], np.inf)


def _spike_remedy(run: Run, first: int, peak: int) -> tuple[str, str | None]:
    norms = run.series["grad_norm"]
    before, during = norms[max(0, first - 4 * _BLOCK) : first], norms[max(0, first - 2) : peak + 1]
    before, during = before[np.isfinite(before)], during[np.isfinite(during)]
    if len(before) and len(during) and not run.setting("train.max_grad_norm"):
        usual, highest = float(np.median(before)), float(during.max())
        if 0 < 3 * usual < highest:
            advice = (
                f" The gradient norm went from about {units.number(usual, 2)} to {units.number(highest, 3)}: "
                "clipping would limit the damage."
            )
            return advice, f"train.max_grad_norm={2 * usual:.2g}"
    if lr := run.setting("optimizer.lr", run.series["lr"].max()):
        return (
            " Look at that batch's samples, or lower the learning rate.",
            f"optimizer.lr={float(lr) / 2:.3g}",
        )
    return "", None


def worsening_validation(run: Run) -> Iterator[Finding]:
    scored = [
        (event.step, loss) for event in run.validations if (loss := event.metrics.get("val_loss")) is not None
    ]
    if len(scored) < 3 or run.restored:  # early stopping has dealt with it
        return
    index = min(range(len(scored)), key=lambda i: scored[i][1])
    best_step, best = scored[index]
    later = [loss for _, loss in scored[index + 1 :]]
    margin = max(_WORSE * abs(best), 0.05 * (scored[0][1] - best))
    if len(later) < 2 or min(later[-3:]) <= best + margin / 2 or later[-1] <= best + margin:
        return
    steps, losses = run.series.even("loss")
    then = losses[steps <= best_step][-_BLOCK:]
    fell = len(then) > 0 and run.train_loss is not None and run.train_loss < then.mean()
    message = (
        f"Validation is getting worse: its loss was {units.number(best)} at step {best_step:,}, and is "
        f"{units.number(later[-1])} at step {scored[-1][0]:,}"
        + (", while the training loss fell. The model overfits." if fell else ".")
    )
    if run.setting("checkpoint.best.metric") == "val_loss" and any(save.best for save in run.saves):
        message += " For the best weights, add `--checkpoint best` to `mpt export`, `chat` or `predict`."
    cost = run.progress.train_seconds * (1 - best_step / run.step) if run.progress and run.step else None
    fix = f"train.steps={best_step}" if best_step else None
    evidence = {"best": best, "last": later[-1]}
    yield Finding("warning", "validation-worse", message, fix, None, best_step, cost, evidence=evidence)


def worse_than_start(run: Run) -> Iterator[Finding]:
    if run.initial is None or (final := run.final_validation) is None or run.status != "completed":
        return
    first, last = (event.metrics.get("val_loss") for event in (run.initial, final))
    if first is not None and last is not None and last > first + _WORSE * abs(first):
        message = (
            f"Training made validation worse: its loss was {units.number(first)} before the first step, and "
            f"is {units.number(last)} now. Lower the learning rate, or train for fewer steps."
        )
        yield Finding("warning", "worse-than-start", message, evidence={"first": first, "last": last})

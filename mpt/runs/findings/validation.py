"""A rule about the time that validation takes."""

from collections.abc import Iterator

from mpt.runs import units
from mpt.runs.findings.finding import Finding
from mpt.runs.run import Run

_WORTH_SAYING_SHARE, _WORTH_SAYING_SECONDS = 0.1, 5.0


def slow_fp32_validation(run: Run) -> Iterator[Finding]:
    """Say so where GPUs train in a half precision and spend much of their time validating in fp32."""
    started, progress = run.started, run.progress
    if started is None or progress is None or not run.setting("precision.fp32_validation", True):
        return
    if started.trainable_parameters < started.parameters:  # frozen half weights are validated as they are
        return
    halves = [plan for plan in started.workers if plan.device != "cpu" and plan.precision != "fp32"]
    seconds = progress.validation_seconds
    if not halves or seconds < _WORTH_SAYING_SECONDS:
        return
    share = seconds / (seconds + progress.train_seconds)
    if share < _WORTH_SAYING_SHARE:
        return
    plan, timed = halves[0], halves[0].pass_seconds
    known = "fp32" in timed and plan.precision in timed
    gain = f", where a training pass is {timed['fp32'] / timed[plan.precision]:.1f}× as fast" if known else ""
    message = (
        f"Validation runs in fp32 and takes {share:.0%} of the time ({units.duration(seconds)}). It could "
        f"run in {plan.precision}{gain}; the metrics then carry that precision's rounding."
    )
    yield Finding(
        "info", "fp32-validation", message, "precision.fp32_validation=false", evidence={"share": share}
    )

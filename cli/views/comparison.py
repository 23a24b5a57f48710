"""What `mpt inspect-run` prints for several runs."""

import time
from collections.abc import Sequence

from rich.text import Text

from mpt.runs import compare, phrases, units
from mpt.runs.run import Run
from mpt_cli.views.terminal import STATUS_STYLES, heading, make_console, show, table


def print_comparison(runs: Sequence[Run]) -> None:
    labels = compare.labels(runs)
    differences = compare.difference_rows(runs)
    show(
        make_console(),
        Text("Results", "bold"),
        table(["", *labels], compare.result_rows(runs)),
        heading("Config keys that differ"),
        table(["", *labels], differences, left=len(runs) + 1) if differences else "None.",
    )


def print_listing(runs: Sequence[Run]) -> None:
    rows = [_row(label, run) for label, run in zip(compare.labels(runs), runs, strict=True)]
    show(
        make_console(),
        table(["run", "status", "launched", "steps", "time", "loss", "val loss"], rows, left=3),
    )


def _row(label: str, run: Run) -> list[str | Text]:
    status, final = phrases.status(run), run.final_metrics
    return [
        label,
        Text(status, STATUS_STYLES[status]),
        time.strftime("%b %d %H:%M", time.localtime(run.launched.time)) if run.launched else units.UNKNOWN,
        f"{run.step:,}",
        units.clock(run.progress.train_seconds) if run.progress else units.UNKNOWN,
        units.number(final["train_loss"]),
        units.number(final["val_loss"]),
    ]

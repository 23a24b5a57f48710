"""What `mpt inspect-run` prints for several runs."""

import time
from collections.abc import Sequence

from rich.text import Text

from mpt.runs import compare, phrases, units
from mpt.runs.run import Run
from mpt_cli.views.terminal import STATUS_STYLES, heading, make_console, show, table, text

_MOST_KEYS = 4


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
    """One row for each run, with the config keys that differ among them."""
    # Where each run was placed comes last: in a sweep, the swept keys are what matters.
    differences = sorted(
        compare.difference_rows(runs), key=lambda row: row[0].startswith("distributed.workers")
    )
    shown, hidden = differences[:_MOST_KEYS], [row[0] for row in differences[_MOST_KEYS:]]
    metrics = list(
        dict.fromkeys(
            ["train_loss", "val_loss", *(run.setting("checkpoint.best.metric", "val_loss") for run in runs)]
        )
    )
    rows = [
        [label, _status(run), *(row[index] for row in shown), *_row(run, metrics)]
        for index, (label, run) in enumerate(zip(compare.labels(runs), runs, strict=True), 1)
    ]
    names = [name.removeprefix("train_").replace("_", " ") for name in metrics]
    header = ["run", "status", *(row[0] for row in shown), "launched", "steps", "time", *names]
    more = (
        [text(f"{units.listed(hidden)} also differ: name the runs to compare them all.", "dim")]
        if hidden
        else []
    )
    show(make_console(), table(header, rows, left=3 + len(shown)), *more)


def _status(run: Run) -> Text:
    return Text(phrases.status(run), STATUS_STYLES[phrases.status(run)])


def _row(run: Run, metrics: Sequence[str]) -> list[str | Text]:
    final = run.final_metrics
    return [
        time.strftime("%b %d %H:%M", time.localtime(run.launched.time)) if run.launched else units.UNKNOWN,
        f"{run.step:,}",
        units.clock(run.progress.train_seconds) if run.progress else units.UNKNOWN,
        *(units.metric(name, final.get(name)) for name in metrics),
    ]

"""`mpt sweep`."""

from pathlib import Path
from typing import Annotated

import typer


def sweep(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config file.", show_default=False)],
    values: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=A,B,C",
            help="Config keys and the values to try, such as optimizer.lr=1e-3,3e-4. "
            "A key with one value applies to every run.",
            show_default=False,
        ),
    ],
    run_dir: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            help="The folder in which each combination gets its run folder.",
            show_default=False,
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run a grid search over config values.

    Each device trains one combination at a time. To resume a sweep that was
    interrupted, run the same command again.
    """
    from mpt.runs.reports.json_report import strict_json
    from mpt.sweep.grid import plan_trials
    from mpt.sweep.sweep import Sweep
    from mpt_cli.views.sweep import SweepView, print_results

    with Sweep.open(plan_trials(config, values), run_dir) as opened, SweepView(opened, as_json) as view:
        opened.run(view.refresh)
    if as_json:
        print(strict_json(opened.as_json()))
    else:
        print_results(opened)
    raise typer.Exit(opened.exit_status)

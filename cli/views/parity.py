"""What `mpt parity` prints."""

import itertools

from rich.table import Table
from rich.text import Text

from mpt.parity.checks import Results
from mpt_cli.views.terminal import make_console


def print_results(results: Results) -> None:
    console = make_console()
    for (backend, device, name), group in itertools.groupby(
        results.checks, lambda check: (check.backend, check.device, check.name)
    ):
        console.print(f"{backend} on {device}: {name}", style="bold")
        table = Table("case", "precision", "largest error", "tolerance", "", box=None, header_style="dim")
        for check in group:
            error = "none" if check.max_abs_err is None else f"{check.max_abs_err:.1e}"
            failure = f"FAILED: {check.error}" if check.error else "FAILED"
            status = Text("ok", style="green") if check.passed else Text(failure, style="bold red")
            table.add_row(check.case, check.precision, error, f"{check.tolerance:.1e}", status)
        console.print(table, "")
    for reason in results.skipped:
        console.print(f"Not run: {reason}", style="yellow", soft_wrap=True)
    if results.passed:
        console.print(f"All {len(results.checks)} checks passed.", style="bold green")
    else:
        failed = sum(not check.passed for check in results.checks)
        console.print(
            f"{failed} of {len(results.checks)} checks failed. Don't train on that device in that precision: "
            "update its driver, undo any overclocking, and run this again.",
            style="bold red",
            soft_wrap=True,
        )

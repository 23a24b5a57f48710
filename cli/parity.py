"""`mpt parity`."""

import dataclasses
import itertools
import json
import os
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from mpt.parity.checks import Results


def parity(
    backend: Annotated[
        str, typer.Option(help="torch (every torch device), one of them (cpu, cuda:N), wgpu, or all.")
    ] = "torch",
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each check; the worst counts.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check that this machine's backends and precisions agree with a float64 reference."""
    from mpt.parity.run import run_parity

    # Mesa's layer for choosing a display's GPU prints errors on a machine without a desktop.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    results = run_parity(backend, repeats)
    if as_json:
        print(json.dumps({"passed": results.passed, **dataclasses.asdict(results)}, indent=2))
    else:
        print_results(results)
    if not results.passed:
        raise typer.Exit(1)


def print_results(results: "Results") -> None:
    from rich.table import Table
    from rich.text import Text

    from mpt_cli.terminal import make_console

    console = make_console()
    for (backend, device, name), group in itertools.groupby(
        results.checks, lambda check: (check.backend, check.device, check.name)
    ):
        console.print(f"{backend} on {device}: {name}", style="bold")
        table = Table("case", "precision", "largest error", "tolerance", "", box=None, header_style="dim")
        for check in group:
            error = "none" if check.max_abs_err is None else f"{check.max_abs_err:.1e}"
            failure = f"FAILED: {check.error}" if check.error else "FAILED"
            verdict = Text("ok", style="green") if check.passed else Text(failure, style="bold red")
            table.add_row(check.case, check.precision, error, f"{check.tolerance:.1e}", verdict)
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

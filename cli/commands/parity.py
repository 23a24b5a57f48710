"""`mpt parity`."""

import dataclasses
import json
import os
from typing import Annotated

import typer


def parity(
    backend: Annotated[
        str, typer.Option(help="torch (every torch device), one of them (cpu, cuda:N), wgpu, or all.")
    ] = "torch",
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each check; the worst counts.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check that this machine's backends and precisions agree with a float64 reference."""
    from mpt.parity.run import run_parity
    from mpt_cli.views.parity import print_results

    # Mesa's layer for choosing a display's GPU prints errors on a machine without a desktop.
    os.environ.setdefault("NODEVICE_SELECT", "1")
    results = run_parity(backend, repeats)
    if as_json:
        print(json.dumps({"passed": results.passed, **dataclasses.asdict(results)}, indent=2))
    else:
        print_results(results)
    if not results.passed:
        raise typer.Exit(1)

"""`mpt parity`."""

import dataclasses
import json
import os
from typing import Annotated

import typer


def parity(
    backend: Annotated[
        str,
        typer.Option(
            metavar="WHAT",
            help="What to test: torch (every torch device), one device (cpu, cuda:N), "
            "wgpu (mpt's WebGPU kernels), or all.",
        ),
    ] = "torch",
    repeats: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="How many times to run each check. The largest error counts."),
    ] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check that this machine's devices compute correct results.

    It compares operations in each precision with a float64 reference, and
    exits with status 1 if any differs by more than its tolerance.
    """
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

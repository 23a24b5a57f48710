"""`mpt eval`."""

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from mpt_cli.commands.model_options import Checkpoint, Fields, Overrides, Precision, PrecisionChoice


def evaluate(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN",
            help="A run folder from mpt train, or a config file to score its model before any training.",
            show_default=False,
        ),
    ],
    overrides: Overrides = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="The data to score: a file, a folder, or a function that returns a Dataset, "
            "such as data.py:test_set. By default, the run's validation data.",
            show_default=False,
        ),
    ] = None,
    checkpoint: Checkpoint = None,
    fields: Fields = None,
    precision: Precision = PrecisionChoice.auto,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compute a model's loss and metrics, on its validation data or on other data."""
    from mpt.config import load_config
    from mpt.errors import InputError
    from mpt.inference.request import ModelRequest

    if fields and data is None:
        raise InputError("--field does nothing without --data.")
    if not run.is_file():
        request = ModelRequest.of_run(run, overrides or [], checkpoint)
    elif checkpoint is None:
        request = ModelRequest(load_config(run, overrides or []), None)
    else:
        raise InputError(f"--checkpoint needs a run folder, but {run} is a config.")
    source = None if data is None else request.source(data, fields or [])
    if source is None and request.config.data.val is None and not request.config.data.val_fraction:
        raise InputError(f"{run} has no validation data. Name the data to score with --data PATH.")

    from mpt.inference.evaluate import evaluate_model

    with contextlib.redirect_stdout(sys.stderr):
        metrics = evaluate_model(request, source, request.workers(precision))
    if as_json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:<{width}}  {value:,}" if isinstance(value, int) else f"{name:<{width}}  {value:.6g}")

"""`mpt predict`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from mpt_cli.commands import model_options as options


def predict(
    run: options.Run,
    given: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="A data file (such as .jsonl, .csv or .npz), a folder of images, "
            "or a function that returns a Dataset, such as data.py:test_set.",
            show_default=False,
        ),
    ],
    overrides: options.Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write to this .jsonl, .csv or .parquet file. By default, JSON Lines are printed.",
            show_default=False,
        ),
    ] = None,
    checkpoint: options.Checkpoint = None,
    ema: options.Ema = False,
    fields: options.Fields = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = 0,
    precision: options.Precision = options.PrecisionChoice.auto,
) -> None:
    """Run a trained model on new inputs, and write one prediction for each."""
    from mpt.inference.request import ModelRequest, say

    options.refuse_idle_top_p(temperature, top_p)
    request = ModelRequest.of_run(run, overrides or [], checkpoint, ema)
    source, destination = request.source(given, fields or []), out and out.absolute()

    from mpt.inference.predict import PredictJob, predict_rows
    from mpt.inference.writers import check_destination, print_rows, write_rows
    from mpt.tasks.prediction import Sampling

    job = PredictJob(request, source, Sampling(max_new_tokens, temperature, top_p), seed)
    if destination is not None:
        check_destination(destination, job.files())
    results = sys.stdout
    rows = predict_rows(job, request.workers(precision))
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(rows):
        if destination is None:
            print_rows(rows, results)
        else:
            write_rows(rows, destination)
            say(f"Wrote {out}.")

"""`mpt bench`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

_SUITE = "With no config"


def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [KEY=VALUE]...",
            help="A YAML file, then overrides. Without a file, the built-in mlp, cnn and gpt are measured.",
            show_default=False,
        ),
    ] = None,
    target_loss: Annotated[
        float | None, typer.Option(metavar="X", help="Race the policies to this validation loss.")
    ] = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Compare with DDP, Accelerate, Lightning and a hand-tuned loop, "
            "or for model.hf with transformers.Trainer and TRL.",
        ),
    ] = False,
    seconds: Annotated[float, typer.Option(min=0.01, help="About how long each trial trains.")] = 1.5,
    rounds: Annotated[int, typer.Option(min=1, help="Interleaved trials of each contender.")] = 3,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only mlp, cnn or gpt.", rich_help_panel=_SUITE)
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only one, equal or unequal.", rich_help_panel=_SUITE),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure precisions and policies on this machine, and recommend one."""
    from mpt.bench.advice import Advisor
    from mpt.bench.peers import compare_config
    from mpt.bench.suite import run_suite
    from mpt.config import load_config
    from mpt.errors import InputError
    from mpt_cli.views.bench import print_report, progress_bar

    overrides = list(arguments or [])
    path = (
        overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()) else None
    )
    if not math.isfinite(seconds) or not math.isfinite(target_loss or 0):
        raise InputError("--seconds and --target-loss must be finite numbers")
    if target_loss is not None and (path is None or peers):
        raise InputError("--target-loss races one config's policies: mpt bench CONFIG --target-loss X")
    if path is not None and (model or case):
        raise InputError("--model and --case choose among the built-in benchmarks; leave out the config")
    config = None if path is None else load_config(path, overrides)
    with progress_bar() as progress:
        if config is None:
            report = run_suite(
                model or [], case or [], overrides, progress, peers=peers, seconds=seconds, rounds=rounds
            )
        elif peers and config.model.hf:
            from mpt.bench.hf_peers import compare_fine_tune

            report = compare_fine_tune(config, progress, seconds, rounds)
        elif peers:
            report = compare_config(config, progress, seconds, rounds)
        else:
            report = Advisor(config, progress, seconds, rounds, target_loss).advise()
    if as_json:
        print(json.dumps(report.as_json(), indent=2, allow_nan=False))
    else:
        print_report(report, ["mpt", "train", *(arguments or [])])
    raise typer.Exit(1 if report.problems else 0)

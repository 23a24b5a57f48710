"""`mpt bench`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

_SUITE = "Built-in benchmarks (without a config)"


def bench(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONFIG KEY=VALUE",
            help="A YAML config file, then config keys to override. "
            "Without a file, mpt measures its built-in mlp, cnn and gpt models.",
            show_default=False,
        ),
    ] = None,
    target_loss: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="Rank the settings by their time to reach this validation loss, not by samples a second.",
        ),
    ] = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Compare mpt with other trainers: DDP, Accelerate, Lightning and a hand-tuned loop, "
            "or transformers.Trainer and TRL for a Hugging Face model.",
        ),
    ] = False,
    seconds: Annotated[
        float,
        typer.Option(min=0.01, metavar="SECONDS", help="About how many seconds each timed run trains for."),
    ] = 1.5,
    rounds: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="How many times to time each setting. The median is shown."),
    ] = 3,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Measure only this model: mlp, cnn or gpt. Can be repeated.",
            rich_help_panel=_SUITE,
        ),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Measure only this set-up: one (a single CPU worker), equal (two of the same speed) "
            "or unequal (two, of which one is slowed down). Can be repeated.",
            rich_help_panel=_SUITE,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time short training runs, and recommend the fastest settings.

    It tries each precision, each device alone, and each way of sharing the
    work among devices (distributed.policy). Nothing is saved.
    """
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

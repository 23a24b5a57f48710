"""`mpt plan`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from mpt.errors import InputError


def plan(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config file.", show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE",
            help="Config keys to override, such as train.batch_size=8.",
            show_default=False,
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE",
            help="Plan for a GPU with this much memory, such as 24GiB. Repeat it for each GPU. "
            "By default, the config's devices.",
            show_default=False,
        ),
    ] = None,
    host_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The free RAM that CPU offload may use, such as 64GiB. By default, this machine's.",
        ),
    ] = None,
    link: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="The bytes a second between the workers: 3GB in a PCIe 3 x4 slot, or 100MB for gigabit "
            "Ethernet. A run measures it.",
        ),
    ] = "3GB",
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Estimate whether a job fits in memory, and with which settings.

    It considers smaller micro-batches, gradient checkpointing, pipeline stages,
    sharding and CPU offload. It needs no GPU and loads no weights. It exits
    with status 1 if the job cannot fit.
    """
    from mpt.config import load_config

    gpus = [_size("--device", each) for each in device or []]
    host_bytes = _size("--host-memory", host_memory) if host_memory else None
    link_speed = _size("--link", link)
    loaded = load_config(config, overrides or [])
    _say("Importing torch")

    from mpt.memory.forecast import forecast
    from mpt_cli.views.plan import print_json, print_plan

    with contextlib.redirect_stdout(sys.stderr):  # users' code may print as it builds
        found = forecast(loaded, gpus, host_bytes, link_speed, _say)
    (print_json if as_json else print_plan)(found)
    raise typer.Exit(0 if found.decision.fits else 1)


def _say(phase: str) -> None:
    print(f"{phase}...", file=sys.stderr, flush=True)


def _size(flag: str, given: str) -> int:
    from mpt.config.sizes import parse_size

    try:
        return parse_size(given)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None

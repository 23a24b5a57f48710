"""The `mpt` entry point. Commands import their machinery when they run, so `--help` stays quick."""

import sys

import typer

from mpt.errors import MptError
from mpt_cli.bench import bench
from mpt_cli.check import check
from mpt_cli.devices import devices
from mpt_cli.export import export
from mpt_cli.init import init
from mpt_cli.inspect_run import inspect_run
from mpt_cli.parity import parity
from mpt_cli.schema import schema
from mpt_cli.train import train

app = typer.Typer(
    help="Train PyTorch models in mixed precision, on devices that don't match.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train)
app.command("check")(check)
app.command("bench")(bench)
app.command("inspect-run")(inspect_run)
app.command("devices")(devices)
app.command("parity")(parity)
app.command("export")(export)
app.command("init")(init)
app.command("schema")(schema)


def main() -> None:
    try:
        app()
    except MptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)

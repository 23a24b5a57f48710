"""The `mpt` entry point. Commands import their machinery when they run, so `--help` stays quick."""

import sys

import typer

from mpt.errors import MptError
from mpt_cli.commands.bench import bench
from mpt_cli.commands.check import check
from mpt_cli.commands.devices import devices
from mpt_cli.commands.export import export
from mpt_cli.commands.init import init
from mpt_cli.commands.inspect_run import inspect_run
from mpt_cli.commands.parity import parity
from mpt_cli.commands.schema import schema
from mpt_cli.commands.train import train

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

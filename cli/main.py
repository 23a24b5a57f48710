"""The `mpt` entry point. Commands import their machinery when they run, so `--help` stays quick."""

import os
import sys

import typer

from mpt.errors import MptError, describe_full_disk
from mpt_cli.commands.bench import bench
from mpt_cli.commands.chat import chat
from mpt_cli.commands.check import check
from mpt_cli.commands.devices import devices
from mpt_cli.commands.evaluate import evaluate
from mpt_cli.commands.export import export
from mpt_cli.commands.init import init
from mpt_cli.commands.inspect_run import inspect_run
from mpt_cli.commands.parity import parity
from mpt_cli.commands.plan import plan
from mpt_cli.commands.predict import predict
from mpt_cli.commands.schema import schema
from mpt_cli.commands.sweep import sweep
from mpt_cli.commands.train import train

app = typer.Typer(
    help="Train PyTorch models in mixed precision, on one device or on several of different speeds.\n\n"
    "A YAML config describes the job. mpt starts one worker process for each device, and writes logs and "
    "checkpoints to a run folder. To get started, run: mpt init",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train)
app.command("check")(check)
app.command("plan")(plan)
app.command("sweep")(sweep)
app.command("bench")(bench)
app.command("inspect-run")(inspect_run)
app.command("devices")(devices)
app.command("parity")(parity)
app.command("eval")(evaluate)
app.command("predict")(predict)
app.command("chat")(chat)
app.command("export")(export)
app.command("init")(init)
app.command("schema")(schema)


def main() -> None:
    try:
        try:
            app()
        finally:
            _flush_output()
    except MptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:
        if line := describe_full_disk(error):
            sys.exit(f"error: {line}")
        raise


def _flush_output() -> None:
    """Flush now, as Python would answer a failure at exit with a traceback."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if line := describe_full_disk(error, "standard output"):
            raise MptError(line) from None

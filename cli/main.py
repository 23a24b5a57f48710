"""The `mpt` entry point. Commands import their machinery when they run, so `--help` stays quick."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from mpt.errors import MptError, describe_full_disk
from mpt.printing import PrintableStream, printable
from mpt.redaction import remember, remember_environment, secrets_in_arguments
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


class _WithoutTypes:
    """typer's help would show Python types: `<bool>` after a flag, and `<list[str]>` after an argument."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
            elif isinstance(parameter, TyperArgument):
                vars(parameter)["display_type_rich"] = lambda ctx: None
        return parameters


class _Command(_WithoutTypes, TyperCommand):
    pass


class _Group(_WithoutTypes, TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


@contextlib.contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """typer quotes the arguments that it refuses, and prints them through a console of its own."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message"):
            vars(error)["message"] = printable(vars(error)["message"])
        raise


app = typer.Typer(
    cls=_Group,
    help="Fine-tune Hugging Face models and train your own PyTorch models, on one device or on several "
    "that differ in speed and memory.\n\n"
    "A YAML config describes the job. mpt starts one worker process for each device, and writes logs and "
    "checkpoints to a run folder. To get started, run: mpt init",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "init": init,
    "check": check,
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "chat": chat,
    "export": export,
    "inspect-run": inspect_run,
    "plan": plan,
    "sweep": sweep,
    "bench": bench,
    "devices": devices,
    "parity": parity,
    "schema": schema,
}
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=_Command)(_function)


def _print_version(wanted: bool) -> None:
    if wanted:
        from mpt.launch.run_folder.provenance import version

        print(f"mpt {version('mpt-train')}, with torch {version('torch')}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the versions of mpt and torch.")
    ] = False,
) -> None:
    pass


def _guard_output() -> None:
    """Keep credentials and escape codes out of all that is printed, but for a model's own piped answers."""
    remember_environment()
    remember(secrets_in_arguments(sys.argv[1:]))
    sys.stderr = PrintableStream(sys.stderr)
    if sys.stdout.isatty() or sys.argv[1:2] not in (["predict"], ["chat"]):
        sys.stdout = PrintableStream(sys.stdout)


def main() -> None:
    _guard_output()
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

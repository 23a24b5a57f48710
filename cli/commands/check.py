"""`mpt check`."""

import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer


def check(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config file.", show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE",
            help="Config keys to override, such as train.batch_size=8.",
            show_default=False,
        ),
    ] = None,
    samples: Annotated[
        int, typer.Option(min=0, metavar="N", help="Show N training samples after preprocessing.")
    ] = 1,
) -> None:
    """Test a config with a dry run, before you train.

    It loads the model and the data, tries one step on each device, and prints
    how training would run. It creates no run folder.
    """
    from mpt.config import dump_config, load_config
    from mpt.launch.launcher import config_notes, launch
    from mpt.runs.folder import RunFolder
    from mpt_cli.commands.train import print_ending
    from mpt_cli.views.check import print_plan

    loaded = load_config(config, overrides or [])
    for note in config_notes(loaded):
        print(f"warning: {note.message}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="mpt-check-") as scratch:
        folder = RunFolder(Path(scratch))
        folder.config.write_text(dump_config(loaded), encoding="utf-8")
        ended = launch(loaded, folder.path, check=True, samples=samples)
        if ended.status in ("completed", "diverged"):
            print_plan(folder)
    if ended.exit_status:
        print_ending(ended)
    elif ended.status == "completed":
        print(
            f"\nThe dry run passed. To train: {shlex.join(['mpt', 'train', str(config), *(overrides or [])])}"
        )
    raise typer.Exit(1 if ended.status == "diverged" else ended.exit_status)

"""`mpt train`."""

import contextlib
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from mpt.config import Config
    from mpt.launch.launcher import Result
    from mpt.launch.output import View
    from mpt.runs.events import Ended
    from mpt.runs.folder import RunFolder

_HOSTS = "Multi-node training"


def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONFIG KEY=VALUE",
            help="A YAML config file, then config keys to override, such as optimizer.lr=1e-3. "
            "With --resume, leave out the file.",
            show_default=False,
        ),
    ] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for logs, checkpoints and final weights. By default, a new one under runs/.",
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Resume the run in this folder from its latest intact checkpoint."),
    ] = None,
    auto_resume: Annotated[
        bool,
        typer.Option(
            "--auto-resume",
            help="Resume the run in --run-dir if there is one, or else start it. If it has finished, "
            "exit with status 0. Use it for jobs that a scheduler restarts.",
        ),
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a torch.profiler trace of a few steps on each device.")
    ] = False,
    nnodes: Annotated[
        int, typer.Option(metavar="N", help="The number of machines.", rich_help_panel=_HOSTS)
    ] = 1,
    node_rank: Annotated[
        int | None,
        typer.Option(
            metavar="R",
            help="This machine's rank, from 0 to N-1. Node 0 writes the run folder.",
            rich_help_panel=_HOSTS,
        ),
    ] = None,
    rdzv_endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Node 0's address and a free port on it. Hosts join with the secret in MPT_JOIN_TOKEN.",
            rich_help_panel=_HOSTS,
        ),
    ] = None,
) -> None:
    """Train a model from a config, or resume a run."""
    gc.disable()  # the workers wait for these imports, which make little garbage
    from mpt.launch import launcher
    from mpt.launch.multinode.cluster import parse_cluster

    gc.freeze()
    gc.enable()
    cluster = parse_cluster(nnodes, node_rank, rdzv_endpoint)
    config = _read_config(arguments or [], run_dir, resume, auto_resume)
    if cluster and cluster.node_rank:
        from mpt.launch.multinode.follower import follow
        from mpt.launch.output import PlainView

        ended = follow(config, cluster, launcher.WORKER, PlainView())
        print_ending(ended)
        raise typer.Exit(ended.exit_status)
    result = launcher.train(
        config,
        resume or run_dir,
        config_file=Path(arguments[0]) if arguments and not resume else None,
        resume=auto_resume or resume is not None,
        profile=profile,
        cluster=cluster,
        open_view=_open_view,
    )
    _print_result(result)
    raise typer.Exit(result.ended.exit_status)


def print_ending(ended: "Ended") -> None:
    if ended.traceback:
        print(ended.traceback.rstrip(), file=sys.stderr)
    if ended.status in ("failed", "diverged"):
        print(f"error: {ended.message}", file=sys.stderr)
    else:
        print(ended.message or "The run completed.", file=sys.stderr)


def _read_config(
    arguments: list[str], run_dir: Path | None, resume: Path | None, auto_resume: bool
) -> "Config":
    from mpt.config import load_config
    from mpt.errors import InputError
    from mpt.launch.run_folder.resume import resumed_config
    from mpt.runs.folder import RunFolder

    if resume:
        if run_dir or auto_resume:
            raise InputError(
                "--resume names the folder itself, so it takes neither --run-dir nor --auto-resume."
            )
        if stray := [word for word in arguments if "=" not in word]:
            raise InputError(
                f"--resume reads the run's own config and takes only KEY=VALUE, not {stray[0]!r}. "
                "To go on with a config file: mpt train CONFIG --run-dir DIR --auto-resume"
            )
        return resumed_config(RunFolder(resume.absolute()), arguments)
    if not arguments:
        raise InputError("Give a config: mpt train CONFIG. `mpt init` writes a starter project.")
    if auto_resume and not run_dir:
        raise InputError("--auto-resume needs --run-dir, to know which run to go on with.")
    return load_config(Path(arguments[0]), arguments[1:])


def _open_view(folder: "RunFolder") -> "contextlib.AbstractContextManager[View]":
    from mpt_cli.views.live import RunView

    return RunView(folder)


def _print_result(result: "Result") -> None:
    if result.already_finished:
        print(
            f"{result.ended.message} Nothing is left to do; to train on, raise train.epochs or train.steps, "
            "or after an early stop, train.early_stopping.patience."
        )
        return
    from mpt_cli.views.summary import print_summary

    # The exit status has to reach a scheduler even when the terminal has gone.
    with contextlib.suppress(OSError, SystemExit):
        if result.ended.traceback:
            print(result.ended.traceback.rstrip(), file=sys.stderr)
        print_summary(result.folder, result.ended)

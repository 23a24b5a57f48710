"""`mpt inspect-run`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from mpt.errors import InputError, describe_full_disk


def inspect_run(
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="DIR",
            help="Run folders, or a folder that holds runs. By default, the newest run under runs/.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print the values logged at each step as CSV.")
    ] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as HTML.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Watch a run live until it ends.")] = False,
) -> None:
    """Show a run's results, speed and problems, or compare several runs."""
    from mpt.runs.compare import labels
    from mpt.runs.load import REPORT_ROWS, find_runs, is_run, load_run
    from mpt.runs.reports.json_report import build_comparison, build_report, strict_json
    from mpt.runs.table import write_csv
    from mpt_cli.views.comparison import print_comparison, print_listing
    from mpt_cli.views.inspect_run import print_run

    if as_json + as_csv + follow > 1:
        raise InputError("--json, --csv and --follow each take over the output: give one of them.")
    paths = [run for path in directories for run in find_runs(path)] if directories else [_newest()]
    listing = directories is not None and len(directories) == 1 and not is_run(directories[0])
    if follow:
        if len(paths) > 1 and not listing:
            raise InputError("--follow watches one run: give one folder.")
        paths, listing = paths[-1:], False
        _follow(paths[0])

    # Many runs share the memory that one may have.
    limit = None if as_csv else max(4096, REPORT_ROWS // max(1, len(paths) // 4))
    runs = [load_run(path, limit) for path in paths]
    if html:
        from mpt.runs.reports.html_report import comparison_page, run_page

        _write(html, run_page(runs[0]) if len(runs) == 1 else comparison_page(runs))
    if as_json:
        print(strict_json(build_comparison(runs) if listing or len(runs) > 1 else build_report(runs[0])))
    elif as_csv:
        write_csv(dict(zip(labels(runs), runs, strict=True)), sys.stdout)
    elif listing:
        print_listing(runs)
    elif len(runs) > 1:
        print_comparison(runs)
    else:
        print_run(runs[0])


def _newest() -> Path:
    from mpt.runs.load import find_runs, is_run

    try:
        return Path() if is_run(Path()) else find_runs(Path("runs"))[-1]
    except InputError:
        raise InputError("there is no run under runs/. Give a run's folder: mpt inspect-run DIR") from None


def _follow(path: Path) -> None:
    from mpt.runs.folder import RunFolder
    from mpt_cli.views.live import RunView

    with RunView(RunFolder(path), attached=True) as view:
        while view.run.alive:
            time.sleep(0.25)
            view.refresh()


def _write(path: Path, page: str) -> None:

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        reason = describe_full_disk(error, path) or f"cannot write {path}: {error.strerror}"
        raise InputError(f"--html: {reason}") from None
    print(f"wrote {path}", file=sys.stderr)

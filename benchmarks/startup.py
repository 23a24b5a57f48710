"""Command to first step, against a bare torchrun script; and `mpt --help`, against its imports."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stock_ddp import MPT, mpt_command, torchrun_command

from mpt.bench.results import Ratio
from mpt.runs.events import Started, Steps
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader
from mpt_cli.views.terminal import make_console, show, table


def run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def mpt_first_step(run_dir: Path) -> float:
    start = time.time()
    run(mpt_command("mlp", 1, run_dir))
    events = {type(event): event for event in EventReader(RunFolder(run_dir).worker_events).read()}
    return events[Started].time + events[Steps].seconds[0] - start


def torchrun_first_step() -> float:
    start = time.time()
    return float(run(torchrun_command("mlp", 1)).split()[-1]) - start


def duration(command: list[str]) -> float:
    start = time.perf_counter()
    run(command)
    return time.perf_counter() - start


def row(name: str, pairs: list[tuple[float, float]], target: float) -> list[str]:
    ours, theirs = zip(*pairs, strict=True)
    medians = (f"{statistics.median(times):.2f} s" for times in (ours, theirs))
    return [name, *medians, str(Ratio.of(name, ours, theirs)), f"≤ {target}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        mpt_first_step(Path(folder, "fills-the-cache"))
        steps = [(mpt_first_step(Path(folder, f"run{n}")), torchrun_first_step()) for n in range(rounds)]
    # `import rich` and `import pydantic` alone are lazy, and load next to nothing.
    imports = [sys.executable, "-c", "import typer, rich.console; from pydantic import BaseModel"]
    helps = [(duration([MPT, "--help"]), duration(imports)) for _ in range(3 * rounds)]
    rows = [row("command to first step", steps, 1.25), row("mpt --help", helps, 1.5)]
    show(make_console(), table(["", "mpt", "baseline", "ratio (range)", "target"], rows))


if __name__ == "__main__":
    main()

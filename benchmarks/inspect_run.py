"""What it costs to watch and to inspect a run: `python -m benchmarks.inspect_run [--steps N]`.

The long run is scripted: four workers in fp16 at 50 steps a second, flushing as the trainer does.
The cost of events and the dashboard is taken in CPU time, which other load changes little.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from mpt.runs.folder import RunFolder
from mpt.runs.reports.write import write_reports
from mpt_cli.views.live import RunView
from tests.support.scripted_run import SCALER, ScriptedRun, falling

MPT = str(Path(sys.executable).with_name("mpt"))
STEP_SECONDS = 0.02
Row = tuple[str, str, str, bool]  # what, measured, target, whether it holds


def train(run: ScriptedRun, until: int, spikes: set[int]) -> None:
    while run.step < until:
        flush = int(min(5, max(0.25, run.step * STEP_SECONDS / 2000)) / STEP_SECONDS)
        run.train(
            min(until, run.step + flush),
            lambda step: 40.0 if step in spikes else round(falling(step), 7),
            STEP_SECONDS,
            flush,
            scale=lambda step: 2.0 ** (15 + step // 2000 % 2),
            scaler=SCALER,
        )


def spread(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def inspecting(folder: Path, spikes: set[int], repeats: int) -> Iterator[Row]:
    page = folder.parent / "page.html"
    walls, cpus, peaks = [], [], []
    for _ in range(repeats):
        began = time.perf_counter()
        process = subprocess.Popen(
            [MPT, "inspect-run", folder, "--html", page], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, "mpt inspect-run failed"
        walls.append(time.perf_counter() - began)
        cpus.append(usage.ru_utime + usage.ru_stime)
        peaks.append(usage.ru_maxrss * 1024 / 1e6)
    yield "inspect-run --html, wall", spread(walls, " s"), "< 2 s", statistics.median(walls) < 2
    yield "inspect-run --html, CPU", spread(cpus, " s"), "< 2 s", statistics.median(cpus) < 2
    yield "inspect-run, peak memory", f"{max(peaks):.0f} MB", "< 300 MB", max(peaks) < 300
    yield "HTML size", f"{page.stat().st_size / 1e6:.2f} MB", "< 2 MB", page.stat().st_size < 2e6
    plots = json.loads(re.findall(r'id="plots">(.*?)</script>', page.read_text(), re.DOTALL)[0])
    kept = len(spikes & set(plots["training"][0]["curves"][0]["x"]))
    yield "spikes in the HTML", str(kept), f"all {len(spikes)}", kept == len(spikes)


@contextlib.contextmanager
def dashboard_view(folder: RunFolder) -> Iterator[RunView]:
    """Drawn in full for an 80×24 terminal, and thrown away."""
    with (
        open(os.devnull, "w", encoding="utf-8") as sink,
        contextlib.redirect_stdout(sink),
        mock.patch.object(sink, "isatty", lambda: True),
        mock.patch.dict(os.environ, TERM="xterm-256color", CI="", COLUMNS="80", LINES="24"),
        RunView(folder) as view,
    ):
        yield view


def watching(run: ScriptedRun, steps: int, spikes: set[int]) -> list[Row]:
    """Writes the long run, with the launcher's view following it."""
    sizes = []
    with dashboard_view(run.folder) as view:
        for part in range(1, 101):
            train(run, steps * part // 100, spikes)
            view.refresh()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    grown = max(sizes[50:]) - max(sizes[:20])
    return [("view's memory, last half over first fifth", f"{grown:+.1f} MB", "< 5 MB", grown < 5)]


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def overhead(folder: Path, seconds: int, repeats: int) -> list[Row]:
    """In real time, at the fastest rate of flushes, with eight workers on the dashboard."""
    run = ScriptedRun(folder).start(10**6, workers=8)
    train(run, 5000, set())
    shares: dict[str, list[float]] = {"writing events": [], "dashboard": []}
    with dashboard_view(run.folder) as view:
        for _ in range(repeats):
            writing = drawing = 0.0
            for _ in range(4 * seconds):
                writing += cpu_seconds(lambda: train(run, run.step + 12, set()))
                drawing += cpu_seconds(view.refresh)
                time.sleep(0.25)
            shares["writing events"].append(100 * writing / seconds)
            shares["dashboard"].append(100 * drawing / seconds)
    both = np.sum(list(shares.values()), axis=0).tolist()
    rows = [(f"{name}, of one core", spread(values, "%"), "", True) for name, values in shares.items()]
    return [*rows, ("both, of one core", spread(both, "%"), "< 2%", statistics.median(both) < 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    spikes = set(range(options.steps // 101, options.steps, options.steps // 101))
    with tempfile.TemporaryDirectory() as scratch:
        run = ScriptedRun(Path(scratch, "long")).start(options.steps, workers=4)
        rows = watching(run, options.steps, spikes)
        unaided = next(inspecting(run.end().folder.path, spikes, options.repeats))
        rows.append(("inspect-run --html, from the events alone", unaided[1], "", True))
        rows.append(
            ("writing both reports, CPU", f"{cpu_seconds(lambda: write_reports(run.folder)):.2f} s", "", True)
        )
        rows += inspecting(run.folder.path, spikes, options.repeats)  # as every ended run is left
        rows += overhead(Path(scratch, "live"), 4, options.repeats)
        print(f"{options.steps:,} steps, {run.folder.worker_events.stat().st_size / 1e6:.0f} MB of events")
    for what, measured, target, holds in rows:
        print(f"{what:<44}{measured:<26}{target:<10}{'' if not target else 'holds' if holds else 'MISSED'}")


if __name__ == "__main__":
    main()

"""Twelve equal trials on a fast and a slow worker, against the fast worker alone.

A simulated slowdown leaves a trial's start-up as quick as ever, which would flatter short trials. So it is
raised until a whole trial, start-up included, takes `--ratio` times as long on the slow worker.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from stock_ddp import MPT

from mpt import load_run
from mpt_cli.views.terminal import make_console, show, table

CONFIG = "model: mlp\ndata: {train: points.npz, loader_workers: 0}\nprecision: {mode: fp32}\n"


def sweep(folder: Path, slowdowns: list[float], trials: int, steps: int) -> tuple[float, list[Path]]:
    """The command's wall time, and its trials' folders."""
    workers = ", ".join(f"{{device: cpu, threads: 1, slowdown: {each:.3f}}}" for each in slowdowns)
    values = [
        "seed=" + ",".join(map(str, range(trials))),
        f"train.steps={steps}",
        f"distributed.workers=[{workers}]",
    ]
    command = [MPT, "sweep", "train.yaml", *values, "--run-dir", f"on-{len(slowdowns)}", "--json"]
    start = time.perf_counter()
    result = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - start
    assert all(trial["status"] == "completed" for trial in result["trials"]), result
    return seconds, [folder / trial["run"] for trial in result["trials"]]


def describe(trials: list[Path], slow: bool) -> str:
    runs = [run for run in map(load_run, trials) if (run.plans[0].slowdown > 1) == slow]
    seconds = [run.ended.time - run.launched.time for run in runs]
    return f"{len(runs)} of {statistics.median(seconds):.1f} s" if runs else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ratio", type=float, default=2.3)
    parser.add_argument("--alone", type=int, help="time only this many trials alone, and scale that up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, random = Path(name), np.random.default_rng(0)
        np.savez(
            folder / "points.npz",
            x=random.normal(size=(4096, 784)).astype("f4"),
            y=random.integers(10, size=4096),
        )
        (folder / "train.yaml").write_text(CONFIG)
        alone, first = sweep(folder, [1], options.alone or options.trials, options.steps)
        alone *= options.trials / len(first)
        totals = [load_run(path).workers[0] for path in first]
        busy = statistics.median(each.compute_seconds + each.optimizer_seconds for each in totals)
        slowdown = 1 + (options.ratio - 1) * alone / options.trials / busy
        both, second = sweep(folder, [1, slowdown], options.trials, options.steps)
        rows = [
            [
                label,
                describe(trials, False),
                describe(trials, True),
                f"{seconds:.1f} s",
                f"{alone / seconds:.2f}×",
            ]
            for label, trials, seconds in (("fast alone", first, alone), ("fast and slow", second, both))
        ]
    header = ["workers", "fast worker's trials", "slow worker's", "wall time", "sooner"]
    show(make_console(), table(header, rows), f"slowdown {slowdown:.1f}, on {busy:.1f} s of compute a trial")


if __name__ == "__main__":
    main()

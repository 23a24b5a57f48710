"""A worker's peak resident memory under `mpt train`, against stock DDP, and over ten times the steps.

Memory that workers share counts in full for each. mpt's runs include the last checkpoint. Linux only.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from stock_ddp import mpt_command, torchrun_command

from mpt_cli.views.terminal import make_console, show, table


def peak_mib(command: list[str]) -> float:
    """The highest of the kernel's high-water marks, over the processes that the command starts."""
    peak = 0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(process.pid).children(recursive=True):
                    if mark := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                        peak = max(peak, int(mark[1]))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for mpt")
    parser.add_argument("--models", nargs="+", choices=["mlp", "cnn"], default=["mlp", "cnn"])
    parser.add_argument("--steps", type=int, default=20)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            stock = peak_mib(torchrun_command(model, options.steps))
            short, long = (
                peak_mib(mpt_command(model, steps, Path(folder, f"{model}{steps}")) + options.overrides)
                for steps in (options.steps, 10 * options.steps)
            )
            sizes = [f"{size:.0f} MiB" for size in (stock, short, long)]
            rows.append([model, *sizes, f"{short / stock:.2f}×", f"{long / short:.2f}×"])
    header = ["", "stock DDP", "mpt", "mpt, 10× the steps", "mpt ÷ DDP (≤ 1.1×)", "growth"]
    show(make_console(), table(header, rows))


if __name__ == "__main__":
    main()

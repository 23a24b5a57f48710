"""`mpt check` with two threads against one thread, on two cores that two other processes keep busy."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memory_plan import chat_job, mpt, write_job


def seconds(config: Path, threads: int) -> float:
    started = time.perf_counter()
    mpt("check", config, f"distributed.workers=[{{device: cpu, threads: {threads}}}]")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as busy:
        config = write_job(Path(scratch), chat_job(Path(scratch)), ["8GiB"], lora=True)
        for _ in range(2):
            busy.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        pairs = [(seconds(config, 1), seconds(config, 2)) for _ in range(rounds)]
    ratios = [two / one for one, two in pairs]
    print(
        "seconds with one thread and with two:", ", ".join(f"{one:.0f} and {two:.0f}" for one, two in pairs)
    )
    print(f"{statistics.median(ratios):.2f}× the time ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()

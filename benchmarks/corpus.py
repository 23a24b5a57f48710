"""Does preparing a corpus take time in proportion to its size, and the same memory at any size?

    python benchmarks/corpus.py [--megabytes 50 500] [--model distilbert/distilgpt2] [--repeats 3]

Each preparation runs in a new process with an empty cache. Without --model the tokens are bytes.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

FORMATS = ("txt", "jsonl")


def write_corpus(file: Path, megabytes: float) -> None:
    """The standard library's source, over and over, a paragraph to a record."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [
        part for source in sources for part in source.read_text("utf-8").split("\n\n") if part.strip()
    ]
    with file.open("wb") as out:
        for text in itertools.cycle(paragraphs):
            out.write((json.dumps({"text": text}) if file.suffix == ".jsonl" else text).encode() + b"\n")
            if out.tell() >= megabytes * 1e6:
                return


def prepare(file: Path, model: str | None) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB, imports included."""
    from mpt.config import parse_config
    from mpt.tasks.build import build_data

    def build(path: Path) -> None:
        keys = {"model": {"hf": model} if model else {"name": "gpt"}, "optimizer": {"lr": 1e-4}}
        build_data(parse_config(keys | {"data": {"train": {"path": str(path)}}}, file.parent))

    with tempfile.TemporaryDirectory(dir=file.parent) as cache:
        os.environ["MPT_CACHE_DIR"] = cache
        # A first, tiny corpus takes imports and downloads out of the timing.
        (tiny := Path(cache) / "tiny.txt").write_text("warm up")
        build(tiny)
        start = time.perf_counter()
        build(file)
        seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs=2, default=[50, 500])
    parser.add_argument("--model", help="use this Hugging Face model's tokenizer")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    small, large = options.megabytes
    table = Table(
        "format", "MB", "seconds", "peak MB", f"time per MB, to {small:g} MB", f"memory, to {small:g} MB"
    )
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    for suffix in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            files = {size: Path(folder) / f"{size}.{suffix}" for size in (small, large)}
            for size, file in files.items():
                write_corpus(file, size)
            rounds = [
                {size: fresh.submit(prepare, file, options.model).result() for size, file in files.items()}
                for _ in range(options.repeats)
            ]
        for size in files:
            seconds, peaks = zip(*(each[size] for each in rounds), strict=True)
            times = [each[size][0] / size / (each[small][0] / small) for each in rounds]
            memories = [each[size][1] / each[small][1] for each in rounds]
            medians = f"{statistics.median(seconds):.1f}", f"{statistics.median(peaks):.0f}"
            table.add_row(suffix, f"{size:g}", *medians, with_spread(times), with_spread(memories))
    fresh.shutdown()
    Console().print(table)


def with_spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    main()

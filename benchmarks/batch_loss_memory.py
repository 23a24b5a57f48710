"""A worker's peak memory under a loss over the whole batch, at one batch size and at ten times that.

It trains all-MiniLM-L6-v2 on pairs of sentences, in micro-batches of one size. Linux only.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from memory import peak_mib
from stock_ddp import MPT

from mpt_cli.views.terminal import make_console, show, table

MODEL, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384
WORDS = ["river", "stone", "winter", "market", "engine", "letter", "garden", "window", "doctor", "silver"]


def write_project(folder: Path, pairs: int, words: int, micro_batch: int) -> Path:
    rng = random.Random(0)
    records = [
        {key: " ".join(rng.choices(WORDS, k=words)) for key in ("anchor", "positive")} for _ in range(pairs)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = {
        "model": {"hf": MODEL, "task": "embedding"},
        "data": {"train": {"path": "pairs.jsonl"}},
        "optimizer": {"lr": 2e-5},
        "train": {"steps": 2, "micro_batch_size": micro_batch},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": 1},
    }
    (path := folder / "train.yaml").write_text(json.dumps(config))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--words", type=int, default=16)
    options, rows = parser.parse_args(), []
    sizes = options.batch_size, 10 * options.batch_size
    with tempfile.TemporaryDirectory() as folder:
        config = write_project(Path(folder), sizes[1], options.words, options.batch_size // 2)
        for size in sizes:
            peak = peak_mib(
                [str(MPT), "train", str(config), f"train.batch_size={size}", "--run-dir", f"{folder}/{size}"]
            )
            own = 4 * (2 * size * WIDTH + size * size) / 2**20
            rows.append([str(size), f"{peak:.0f} MiB", f"{own:.1f} MiB"])
    show(make_console(), table(["batch", "peak", "features and similarities"], rows))


if __name__ == "__main__":
    main()

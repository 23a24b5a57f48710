"""A worker's peak resident memory from start-up through a checkpoint, against a plain loop's.

The plain loop is one process that trains the same model with fused AdamW, in bf16 under `torch.autocast`, and
saves the same weights and optimizer state with `torch.save`, which copies nothing. Memory that workers share
counts in full for each. Linux only.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

WIDTH, STEPS, BATCH_SIZE = 2048, 4, 16
ARRANGEMENTS = {
    "one worker": ["distributed.workers=1"],
    "two workers, shared memory": ["distributed.workers=2"],
    "two workers at 2.3 to 1, shared memory": [
        "distributed.workers=[{device: cpu}, {device: cpu, slowdown: 2.3}]"
    ],
    "two workers at 10 to 1, shared memory": [
        "distributed.workers=[{device: cpu}, {device: cpu, slowdown: 10}]"
    ],
    "two workers, gloo": ["distributed.workers=2", "distributed.shared_memory=false"],
}


def mlp(depth: int) -> nn.Module:
    layers = [each for _ in range(depth) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 10))


def points() -> TensorDataset:
    return TensorDataset(torch.randn(STEPS * BATCH_SIZE, WIDTH), torch.randint(10, (STEPS * BATCH_SIZE,)))


def plain_loop(depth: int, precision: str, path: Path) -> None:
    model = mlp(depth)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, (inputs, targets) in enumerate(torch.utils.data.DataLoader(points(), BATCH_SIZE), 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if step % 2 == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def main() -> None:
    from memory import peak_mib
    from stock_ddp import MPT

    from mpt.bench.results import Ratio
    from mpt_cli.views.terminal import make_console, show, table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for mpt")
    parser.add_argument("--depth", type=int, default=12, help="12 layers are 50M parameters")
    parser.add_argument("--only", default="", help="the arrangements that have this in their names")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of mpt and the loop")
    parser.add_argument("--rounds", type=int, default=3)
    options, here = parser.parse_args(), Path(__file__).absolute()
    peaks: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "train.yaml")
            job = {
                "model": {"target": f"{here}:mlp", "args": {"depth": options.depth}},
                "data": {"train": f"{here}:points"},
                "train": {"steps": STEPS, "batch_size": BATCH_SIZE},
                "precision": {"mode": options.precision},
                "checkpoint": {"every": 2, "keep": 1},
            }
            config.write_text(json.dumps(job))
            loop = [
                sys.executable,
                str(here),
                "--plain",
                str(options.depth),
                options.precision,
                f"{folder}/pt",
            ]
            # Only a command's children are measured.
            peaks["plain loop"].append(peak_mib(["sh", "-c", '"$@"; exit $?', "sh", *loop]))
            for number, (name, overrides) in enumerate(ARRANGEMENTS.items()):
                if options.only in name:
                    command = [MPT, "train", str(config), *overrides, *options.overrides]
                    peaks[name].append(peak_mib([*command, "--run-dir", f"{folder}/{number}"]))
    rows = [
        [name, f"{statistics.median(own):.0f} MiB", str(Ratio.of(name, own, peaks["plain loop"]))]
        for name, own in peaks.items()
    ]
    show(make_console(), table(["", "peak", "÷ plain loop (≤ 1.15×)"], rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        plain_loop(int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
    else:
        main()

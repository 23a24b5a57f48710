"""How long a checkpoint pauses training, against a plain copy of the same state in memory.

One CPU worker, 100M parameters, AdamW. The target is a ratio of at most 2. It takes about 4 GB of memory
and 2.5 GB in --folder. Run: python benchmarks/checkpoint_pause.py
"""

import argparse
import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from mpt.checkpoint.store import listed, newest_whole
from mpt.config import parse_config
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.runs.folder import RunFolder
from mpt.training.checkpointing import CheckpointManager
from mpt.training.loop import Trainer
from mpt.training.run import set_up
from mpt.training.setup.load import Worker
from mpt.worker.job import Job, WorkerSpec

LAYERS = 100


def model(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))


def samples(width: int) -> TensorDataset:
    return TensorDataset(torch.randn(8, width), torch.randn(8, width))


def trainer_after_one_step(width: int, run: RunFolder) -> Trainer:
    mapping = {
        "model": {"target": f"{__file__}:model", "args": {"width": width}},
        "data": {"train": {"target": f"{__file__}:samples", "args": {"width": width}}, "loader_workers": 0},
        "loss": "mse",
        "train": {"batch_size": 2},
        "checkpoint": {"keep": 1},
    }
    job = Job(
        config=parse_config(mapping, Path.cwd()),
        workers=[WorkerSpec(device="cpu", threads=1, precision="fp32")],
        run_dir=run.path,
        scratch=run.path,
        launched_at=time.time(),
    )
    no_launcher: Any = SimpleNamespace(
        rank=0,
        local_rank=0,
        stop_signal=0,
        beat=lambda phase: None,
        take_save_request=lambda: False,
        build_turn=contextlib.nullcontext,
    )
    group = Group()
    trainer, _ = set_up(Worker.start(job, group, no_launcher, EventQueue(group)))
    trainer.try_one_round()
    return trainer


def save(trainer: Trainer, step: int) -> None:
    trainer.checkpoints.save(step, *trainer.state.capture(step, validated=True), None)


def seconds(action: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    result = action(*args, **kwargs)
    elapsed = time.perf_counter() - start
    del result  # freeing a copy is no part of making it
    return elapsed


def longest_stall(checkpoints: CheckpointManager, run: RunFolder, step: int) -> float:
    """The longest that the writer keeps a busy Python thread waiting, until the checkpoint is whole."""
    longest = 0.0
    while not any(path.name.endswith(f"-{step}") for path in listed(run.checkpoints)):
        checkpoints.check()
        last = start = time.perf_counter()
        while last - start < 0.1:
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=1e8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to write; by default, the temporary folder")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run = RunFolder(Path(folder))
        trainer = trainer_after_one_step(round(math.sqrt(options.parameters / LAYERS)), run)
        checkpoints = trainer.checkpoints
        weights = torch.rand(round(options.parameters))
        state = [weights, torch.rand_like(weights), torch.rand_like(weights)]
        rounds = []
        for step in range(1, options.rounds + 1):
            copy = seconds(lambda: [tensor.clone() for tensor in state])
            pause = seconds(save, trainer, step)
            start = time.perf_counter()
            stall = longest_stall(checkpoints, run, step)
            checkpoints.wait()
            rounds.append((copy, pause, pause / copy, time.perf_counter() - start, stall))
        newest, _ = newest_whole(run.checkpoints)
        assert newest is not None
        size = sum(file.stat().st_size for file in newest.iterdir())

    print(
        f"{weights.numel() / 1e6:.1f}M parameters, {size / 1e6:.0f} MB a checkpoint, {len(rounds)} rounds\n"
    )
    print("| | median | range |\n|---|---|---|")
    names = (
        "plain copy, s",
        "training's pause, s",
        "pause / copy (target: at most 2)",
        "background flush, read-back and rotation, s",
        "longest stall of Python meanwhile, s",
    )
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {statistics.median(values):.3f} | {min(values):.3f} to {max(values):.3f} |")


if __name__ == "__main__":
    main()

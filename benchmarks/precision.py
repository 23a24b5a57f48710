"""What diagnosis costs, what the `auto` scaler saves, and what gradient checkpointing saves.

All on the built-in gpt, with the standard library's source as text. Run: python benchmarks/precision.py
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import profile

from mpt import LossScaler, Precision, checkpoint_modules
from mpt.config import PrecisionConfig
from mpt.models.gpt import GPT
from mpt.precision.overflow_debugger import SAMPLE_EVERY, OverflowDebugger
from mpt.precision.ranges import sample_ranges
from mpt.precision.replay import run_pass

DEVICE = torch.device("cpu")
FP16 = Precision("fp16", DEVICE)
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))


@dataclass
class Pass:
    model: nn.Module
    indices: Tensor
    batch: Tensor

    def forward(self) -> Tensor:
        logits = self.model(self.batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), self.batch[:, 1:].flatten())


def draw(model: GPT, size: int) -> Pass:
    context = model.positions.num_embeddings
    starts = torch.randint(len(TEXT) - context, (size,))
    return Pass(model, starts, TEXT.unfold(0, context + 1, 1)[starts])


def train_step(current: Pass, optimizer: torch.optim.Optimizer, scaler: LossScaler) -> float:
    with FP16.forward():
        loss = current.forward()
    with FP16.backward():
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.item()


def diagnosis(rounds: int) -> None:
    """Each round times steps, then all that the doctor does over one whole period of clean steps."""
    model, scaler = GPT(256, 64), LossScaler()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    doctor, current, shares = OverflowDebugger(model, FP16, PrecisionConfig(), rank=0), draw(model, 16), []
    train_step(current, optimizer, scaler)
    for number in range(rounds):
        start = time.perf_counter()
        for _ in range(3):
            train_step(current, optimizer, scaler)
        middle = time.perf_counter()
        for step in range(number * SAMPLE_EVERY, (number + 1) * SAMPLE_EVERY):
            doctor.after_step(step, scaler.loss_scale, True, [current])
        shares.append((time.perf_counter() - middle) / SAMPLE_EVERY / ((middle - start) / 3))
    spread = f"{min(shares):.2%} to {max(shares):.2%}"
    print(f"Diagnosis costs {statistics.median(shares):.2%} of an fp16 step ({spread}). Target: under 2%\n")


def strategies(steps: int, seeds: int, interval: int) -> None:
    print(f"{steps} steps, growth_interval {interval}. Target: auto skips at most a quarter as many")
    print(
        f"{'strategy':10}{'seed':>5}{'skipped':>9}{'median scale':>14}{'flushed':>10}{'lost':>10}{'loss':>7}"
    )
    for seed in range(seeds):
        for strategy in ("dynamic", "auto"):
            torch.manual_seed(seed)
            model = GPT(256, 32, width=64, depth=2)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            scaler, scales, losses, ranges = (
                LossScaler(strategy=strategy, growth_interval=interval),
                [],
                [],
                [],
            )
            for step in range(steps):
                current = draw(model, 8)
                scales.append(scaler.loss_scale)
                if step % 37 == 36:  # out of step with the growth
                    ranges += sample_ranges(model, current.forward, DEVICE, scaler.loss_scale)
                losses.append(train_step(current, optimizer, scaler))
            flushed, lost = (
                statistics.mean(getattr(r, name) for r in ranges) for name in ("flushed", "lost")
            )
            print(
                f"{strategy:10}{seed:5}{scaler.statistics.overflow_steps:9}{statistics.median_low(scales):14.0f}"
                f"{flushed:10.4%}{lost:10.1e}{statistics.mean(losses[-30:]):7.3f}"
            )
    print("flushed: the share of gradient values that fp16 zeroes; lost: their share of the magnitude\n")


def peak_bytes(current: Pass, precision: Precision) -> int:
    """The allocator's peak over one pass, beside the weights."""
    with profile(profile_memory=True) as profiler:
        run_pass(current.forward, precision)
    held = peak = 0
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    for event in sorted(events, key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    current.model.zero_grad()
    return peak


def checkpointing(rounds: int) -> None:
    print("Gradient checkpointing: 8 blocks of width 128, 16 × 128 tokens. Target: a lower peak")
    print(f"{'precision':10}{'plain MB':>10}{'checkpointed MB':>17}{'time':>8}")
    passes = [draw(GPT(256, 128, depth=8), 16) for _ in range(2)]
    checkpoint_modules(passes[1].model, True)
    for precision in (Precision("fp32", DEVICE), FP16):
        plain, recomputed = (peak_bytes(each, precision) / 1e6 for each in passes)
        ratios = []
        for _ in range(rounds):
            marks = [time.perf_counter()]
            for each in passes:
                run_pass(each.forward, precision)
                each.model.zero_grad()
                marks.append(time.perf_counter())
            ratios.append((marks[2] - marks[1]) / (marks[1] - marks[0]))
        timing = f"{statistics.median(ratios):7.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{precision.name:10}{plain:10.0f}{recomputed:17.0f}{timing}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--growth-interval", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5, help="of each timing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    diagnosis(options.rounds)
    strategies(options.steps, options.seeds, options.growth_interval)
    checkpointing(options.rounds)


if __name__ == "__main__":
    main()

"""How fast, and in how much memory, does mpt fine-tune SmolLM2-135M-Instruct?

    python benchmarks/finetune_speed.py [lora] [full] [equal-rows] [workers]

lora, full  one worker against transformers.Trainer and TRL, on conversations of uneven length
equal-rows  the same with LoRA, on rows of 256 tokens that all count
workers     LoRA on one one-thread worker, on two, and on two at a simulated 2.3 to 1,
            all in passes of 1,024 tokens

It needs the hub and the `hf` and `bench` extras. It exits 1 if a contender does not reach mpt's loss.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import torch
from conversations import conversations, write_conversations

from mpt import cache
from mpt.bench.hf_peers import (
    MIN_STEPS,
    PEERS,
    TokenResult,
    contender,
    fastest_pass,
    on_one_worker,
    report_of,
)
from mpt.bench.hf_workload import HfWorkload
from mpt.bench.pool import WorkerPool
from mpt.bench.results import Ratio, Report, TrialCounter, interleave
from mpt.config import Config, parse_config, with_overrides
from mpt.data.batches import IGNORE
from mpt_cli.views.bench import print_report, progress_bar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER_WEIGHTS, HEAD_WEIGHTS, WIDTH, LAYERS = 106_168_320, 28_311_552, 576, 30
THREAD = "{device: cpu, threads: 1}"
WORKERS = {
    "one worker": f"[{THREAD}]",
    "two equal workers": f"[{THREAD}, {THREAD}]",
    "two at 2.3 to 1": f"[{THREAD}, {{device: cpu, threads: 1, slowdown: 2.3}}]",
}


def job(case: str, steps: int, precision: str = "fp32") -> Config:
    folder = cache.cache_dir("benchmarks")  # a lasting path, so that tuning is remembered
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "chats.jsonl").exists():
        texts = (message["content"] for record in conversations() for message in record["messages"])
        (folder / "text.txt").write_text("\n".join(texts), "utf-8")
        write_conversations(folder / "chats.jsonl")
    rows = case == "equal-rows"
    config = {
        "model": {"hf": MODEL, "lora": None if case == "full" else {"rank": 8, "targets": ["all-linear"]}},
        "data": {"train": "text.txt" if rows else "chats.jsonl", "max_length": 256 if rows else 512},
        "optimizer": {"lr": 2e-5 if case == "full" else 2e-4},
        "train": {
            "steps": steps,
            "batch_size": {"equal-rows": 4, "workers": 16}.get(case, 8),
            "max_grad_norm": 1,
        },
        "precision": {"mode": precision},
        "distributed": {"workers": ["cpu"]},
    }
    return on_one_worker(parse_config(config, folder))


def against_peers(config: Config, options: argparse.Namespace, progress: TrialCounter) -> Report:
    ours, peers = contender(with_overrides(config, [f"train.micro_batch_tokens={options.tokens}"]), "mpt"), []
    for peer in options.peer or PEERS:
        if options.setup != "tuned":
            peers.append(contender(config, peer))
        if options.setup != "defaults":
            size = fastest_pass(with_overrides(config, [f"train.steps={MIN_STEPS}"]), peer, progress)
            peers.append(contender(config, peer, size))
    progress.expect(options.rounds * (1 + len(peers)))
    shutil.rmtree(cache.cache_dir("pass-tokens"), ignore_errors=True)  # so that the search counts in the peak
    with WorkerPool.open(config, fresh_processes=True) as pool:
        interleave(pool, [ours, *peers], options.rounds, progress)
    report = report_of(ours, peers)
    if ours.measurements:
        rate = model_flops_per_sample(config, ours.warm_up) * ours.speed
        limit = matmul_rate(torch.bfloat16 if options.precision == "bf16" else torch.float32)
        report.notes.append(
            f"By the model's own FLOPs, some of which mpt skips, it does {rate / 1e9:.0f} of matmul's "
            f"{limit / 1e9:.0f} GFLOPS: {rate / limit:.0%}."
        )
    return report


def across_workers(config: Config, options: argparse.Namespace, progress: TrialCounter) -> Report:
    """All take the same steps to the same losses, so the ratio of speeds is that of the time to any loss."""
    results: list[TokenResult] = []
    for name, workers in WORKERS.items():
        results.append(
            contender(
                with_overrides(config, [f"distributed.workers={workers}", "train.micro_batch_tokens=1024"]),
                "mpt",
            )
        )
        results[-1].name = name
    progress.expect(options.rounds * len(results))
    with WorkerPool.open(results[-1].trial.config) as pool:
        interleave(pool, results, options.rounds, progress)
    alone, *pairs = results
    report = Report(list(results), problems=report_of(alone, pairs).problems)
    if not report.problems:
        report.ratios = [Ratio.of(f"{pair.name} against one", pair.speeds, alone.speeds) for pair in pairs]
    return report


def model_flops_per_sample(config: Config, first_step: int) -> float:
    """Every real token through the layers and causal attention, and the counted ones through the head."""
    work = HfWorkload.build(config)
    samples = [sample for step in range(first_step, work.steps) for sample in work.batch(step)]
    each_weight = 6 if config.model.lora is None else 4  # frozen weights need no gradient
    return sum(
        each_weight * LAYER_WEIGHTS * len(labels)
        + each_weight * HEAD_WEIGHTS * sum(label != IGNORE for label in labels[1:])
        + 6 * LAYERS * WIDTH * len(labels) ** 2
        for labels in (sample["labels"] for sample in samples)
    ) / len(samples)


def matmul_rate(dtype: torch.dtype) -> float:
    """The best of twenty products of 2,048-square matrices, on all cores."""
    left, right, output = torch.randn(3, 2048, 2048, dtype=dtype)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(left, right, out=output)
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def main() -> None:
    cases = ["lora", "full", "equal-rows", "workers"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=cases)
    parser.add_argument("--steps", type=int, default=8, help="in each trial; the first quarter is not timed")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved trials of each contender")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of all contenders")
    parser.add_argument("--tokens", default="auto", help="mpt's train.micro_batch_tokens, against the peers")
    parser.add_argument("--peer", action="append", choices=PEERS, help="only this peer")
    parser.add_argument("--setup", choices=["defaults", "tuned"], help="only this set-up of each peer")
    options, failed = parser.parse_args(), False
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    for case in options.cases:
        with progress_bar() as progress:
            run = across_workers if case == "workers" else against_peers
            report = run(job(case, options.steps, options.precision), options, progress)
        print(f"\n{case}")
        print_report(report, [Path(__file__).name])
        failed |= bool(report.problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()

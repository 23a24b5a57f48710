"""How long does the whole of a short fine-tune take, start-up included?

    python benchmarks/whole_command.py [trl] [first-step] [busy-cores]

trl         eight steps of the chat LoRA with empty caches, against a whole script of padding-free TRL
first-step  from the command to its first step, against a script that only imports and loads the model
busy-cores  beside two busy processes, `mpt check` on two threads against the same on one

The model is downloaded before anything is timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from conversations import write_conversations
from huggingface_hub import snapshot_download
from stock_ddp import MPT

from mpt.bench.results import Ratio
from mpt.runs.events import Started
from mpt.runs.folder import RunFolder
from mpt.runs.reader import last_event

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = [sys.executable, str(Path(__file__).with_name("trl_script.py"))]


class Bench:
    def __init__(self, folder: Path, precision: str) -> None:
        self.folder, self.precision = folder, precision
        write_conversations(folder / "chats.jsonl")
        config = {
            "model": {"hf": MODEL, "lora": {"rank": 8, "alpha": 16, "targets": ["all-linear"]}},
            "data": {"train": "chats.jsonl", "max_length": 512},
            "optimizer": {"lr": 2e-4},
            "train": {"steps": 8, "batch_size": 8, "max_grad_norm": 1},
            "precision": {"mode": precision},
            "distributed": {"workers": 1},
        }
        (folder / "train.yaml").write_text(yaml.safe_dump(config))

    def fresh(self) -> str:
        return tempfile.mkdtemp(dir=self.folder)

    def seconds(self, *command: str, cache: str | None = None) -> float:
        caches = {"MPT_CACHE_DIR": cache or self.fresh(), "HF_DATASETS_CACHE": self.fresh()}
        start = time.time()
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | caches, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return time.time() - start

    def train(self, *overrides: str, cache: str | None = None) -> tuple[float, float]:
        """Return the seconds of the whole command, and those until training began."""
        run, start = self.fresh(), time.time()
        seconds = self.seconds(MPT, "train", "train.yaml", "--run-dir", run, *overrides, cache=cache)
        started = last_event(RunFolder(Path(run)).worker_events, Started)
        print(f"  mpt {seconds:.1f} s; start-up {started.phase_seconds}", flush=True)
        return seconds, started.time - start

    def script(self, kind: str) -> float:
        return self.seconds(*SCRIPT, kind, MODEL, self.precision, "chats.jsonl", self.fresh())


def report(name: str, above: list[float], below: list[float], target: str) -> None:
    medians = " over ".join(f"{statistics.median(times):.1f} s" for times in (above, below))
    print(f"{name}: {medians}, {Ratio.of(name, above, below)}; target {target}", flush=True)


def against_trl(bench: Bench, rounds: int) -> None:
    ours, theirs = zip(*((bench.train()[0], bench.script("trl")) for _ in range(rounds)), strict=True)
    report("TRL's script over mpt's command", theirs, ours, "at least 1.7")


def first_step(bench: Bench, rounds: int) -> None:
    cold, warm, bare = [], [], []
    for _ in range(rounds):
        cache = bench.fresh()
        for times in (cold, warm):
            times.append(bench.train("train.steps=1", cache=cache)[1])
        bare.append(bench.script("bare"))
    report("first step with an empty cache, over the bare script", cold, bare, "at most 1.5")
    report("first step with a warm cache, over the bare script", warm, bare, "at most 1.5")


def busy_cores(bench: Bench, rounds: int) -> None:
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        times = [
            [
                bench.seconds(
                    MPT, "check", "train.yaml", f"distributed.workers=[{{device: cpu, threads: {n}}}]"
                )
                for n in (2, 1)
            ]
            for _ in range(rounds)
        ]
    finally:
        for rival in rivals:
            rival.kill()
    report("two threads over one, beside two busy processes", *zip(*times, strict=True), "at most 1.5")


def main() -> None:
    cases = {"trl": against_trl, "first-step": first_step, "busy-cores": busy_cores}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    options = parser.parse_args()
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.precision)
        for case in options.cases:
            cases[case](bench, options.rounds)


if __name__ == "__main__":
    main()

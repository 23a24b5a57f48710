"""The memory planner against the kernel's own count of each CPU worker's peak. Linux only.

    python benchmarks/memory_plan.py estimates    # the plan's peak against the measured one
    python benchmarks/memory_plan.py caps         # jobs that no worker could hold alone
    python benchmarks/memory_plan.py time         # `mpt plan` for 80 blocks against 8

Each case of the first two trains, validates and saves. Under `caps` it also resumes and exports.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

HERE = Path(__file__).absolute()
MPT = str(Path(sys.executable).with_name("mpt"))
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_LLAMA = "HuggingFaceTB/SmolLM2-360M-Instruct"  # 1,380 MiB in fp32
MIB = 2**20


def mlp(width: int, depth: int) -> nn.Module:
    layers = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def cnn(width: int, depth: int) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())

    blocks = [block(3), *(block(width) for _ in range(depth - 1))]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def noise(count: int, shape: list[int]) -> TensorDataset:
    return TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))


def own_job(model: str, width: int, depth: int, shape: list[int], batch_size: int) -> dict:
    return {
        "model": {"target": f"{HERE}:{model}", "args": {"width": width, "depth": depth}},
        "data": {"train": {"target": f"{HERE}:noise", "args": {"count": 4 * batch_size, "shape": shape}}},
        "train": {"steps": 2, "batch_size": batch_size},
    }


def chat_job(folder: Path, model: str = LLAMA, max_length: int = 256) -> dict:
    from conversations import conversations

    path = folder / "chats.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in conversations()[:32]))
    return {
        "model": {"hf": model},
        "data": {"train": str(path), "max_length": max_length},
        "train": {"steps": 2, "batch_size": 4},
    }


def preference_job(folder: Path) -> dict:
    """Each request prefers its own answer to that of the next."""
    from conversations import conversations

    path, chats = folder / "pairs.jsonl", [record["messages"] for record in conversations()[:33]]
    pairs = ({"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]} for a, b in itertools.pairwise(chats))
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return chat_job(folder) | {"data": {"train": str(path), "max_length": 128}}


def write_job(folder: Path, job: dict, caps: list[str], lora: bool = False) -> Path:
    workers = [{"device": "cpu", "threads": 1, "memory": cap} for cap in caps]
    whole = job | {
        "model": job["model"]
        | ({"lora": {"targets": ["all-linear"] * ("hf" in job["model"])}} if lora else {}),
        "data": job["data"] | {"val_fraction": 0.1},
        "optimizer": {"lr": 1e-5},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": workers, "shared_memory": False},
        "checkpoint": {"keep": 1, "best": None},
    }
    path = Path(tempfile.mkdtemp(dir=folder)) / "train.yaml"
    path.write_text(json.dumps(whole))
    return path


def mpt(*arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run([MPT, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in statuses:
        raise RuntimeError(f"mpt {arguments[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def train(config: Path, *arguments: object) -> dict:
    """Train, or resume, and return the report. Its peaks are the kernel's, read as each worker exits."""
    run = config.with_name("run")
    mpt("train", *(["--resume", run] if run.exists() else [config, "--run-dir", run]), *arguments)
    return json.loads((run / "report.json").read_text())


def estimate(name: str, config: Path, overrides: list[str]) -> list[str]:
    planned = json.loads(mpt("plan", config, *overrides, "--json"))["workers"][0]["peak_bytes"]
    worker = train(config, *overrides)["workers"][0]
    sizes = (planned, worker["planned_peak_bytes"], worker["peak_bytes"])
    errors = (f"{size / worker['peak_bytes'] - 1:+.1%}" for size in sizes[:2])
    return [name, *(f"{size / MIB:,.0f}" for size in sizes), *errors]


def under_caps(name: str, config: Path, overrides: list[str]) -> list[list[str]]:
    reports = train(config, *overrides), train(config, "train.steps=3")
    mpt("export", config.with_name("run"), config.with_name("out.safetensors"))
    rows = []
    for first, resumed in zip(*(report["workers"] for report in reports), strict=True):
        cap, peaks = first["memory_bytes"], (first["peak_bytes"], resumed["peak_bytes"])
        sizes = (f"{size / MIB:,.0f}" for size in (cap, first["planned_peak_bytes"], *peaks))
        held = max(peaks) <= cap and resumed["samples"] > 0 and reports[1]["steps"] == 3
        facts = [reports[0]["sharding"], f"{first['state_share']:.0%}", *sizes, str(resumed["samples"])]
        rows.append([name, *facts, str(reports[1]["launches"] - 2), "yes" if held else "NO"])
    return rows


def planning_time(folder: Path, method: str, overrides: list[str], rounds: int = 5) -> list[str]:
    """Time the whole command at two depths of Llama 3.1 8B's blocks, in turns, and take each one's best."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    keys = {"model": {"hf": str(folder)}, "data": {"train": "unread.jsonl", "max_length": 1024}}
    config = folder / "train.yaml"
    config.write_text(json.dumps(keys | {"optimizer": {"lr": 1e-5}, "train": {"batch_size": 16}}))
    seconds: dict[int, list[float]] = {8: [], 80: []}
    for _, depth in itertools.product(range(rounds), seconds):
        settings = {"model_type": "llama", "num_hidden_layers": depth, **sizes}
        (folder / "config.json").write_text(json.dumps(settings))
        started = time.perf_counter()
        mpt("plan", config, *overrides, "--device", "24GiB", "--device", "8GiB", statuses=(0, 1))
        seconds[depth].append(time.perf_counter() - started)
    shallow, deep = map(min, seconds.values())
    return [method, f"{shallow:.1f} s", f"{deep:.1f} s", f"{deep / shallow:.2f}"]


def main() -> None:
    from mpt_cli.views.terminal import make_console, show, table

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["estimates", "caps", "time"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for mpt")
    parser.add_argument("--only", default="", help="the cases that have this in their names")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.part == "estimates":
            jobs = {
                "Llama": chat_job(folder),
                "MLP": own_job("mlp", 2048, 16, [2048], 256),
                "CNN": own_job("cnn", 32, 8, [3, 96, 96], 32),
            }
            cases = [
                (f"{name}, {kind}", write_job(folder, job, ["8GiB"], lora=kind == "LoRA"), options.overrides)
                for name, job in jobs.items()
                for kind in ("in full", "LoRA")
                if options.only in f"{name}, {kind}"
            ]
            with ThreadPoolExecutor(2) as pool:
                rows = list(pool.map(lambda case: estimate(*case), cases))
            header = ["MiB", "mpt plan", "the run's plan", "measured", "error of mpt plan", "of the run's"]
        elif options.part == "time":
            lora = ["model.lora.targets=[all-linear]"]
            methods = {"in full": [], "LoRA": lora, "QLoRA": [*lora, "model.quantize=nf4"]}
            rows = [
                planning_time(folder, name, [*keys, *options.overrides]) for name, keys in methods.items()
            ]
            header = ["mpt plan", "8 blocks", "80 blocks", "ratio"]
        else:
            large = own_job("mlp", 2048, 40, [2048], 16)  # 168M parameters
            named = {
                "168M, 3.5 and 2 GiB": (large, ["3.5GiB", "2GiB"]),
                "168M, 2.1 and 2.1 GiB": (large, ["2.1GiB", "2.1GiB"]),
                "SmolLM2-135M, 2.4 and 2.1 GiB": (chat_job(folder), ["2.4GiB", "2.1GiB"]),
                "SmolLM2-135M with DPO, 2.1 and 2.1 GiB": (preference_job(folder), ["2.1GiB", "2.1GiB"]),
                "SmolLM2-360M with LoRA, 1.8 and 1.8 GiB": (
                    chat_job(folder, LARGER_LLAMA, 128),
                    ["1.8GiB", "1.8GiB"],
                ),
            }
            rows = [
                row
                for name, (job, caps) in named.items()
                if options.only in name
                for row in under_caps(name, write_job(folder, job, caps, "LoRA" in name), options.overrides)
            ]
            header = [
                "MiB",
                "sharding",
                "state",
                "cap",
                "plan",
                "peak",
                "resumed",
                "samples",
                "retries",
                "held",
            ]
    show(make_console(), table(header, rows))


if __name__ == "__main__":
    main()

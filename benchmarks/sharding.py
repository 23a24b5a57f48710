"""The speed of sharded training on two CPU workers at a simulated 2.3 to 1, all over gloo.

`sharding: optimizer` is compared with an unsharded run, and `sharding: full` with plain FSDP2 on equal
shares. Each figure is the median of the later steps, once the shares have settled.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from stock_ddp import MPT
from torch import nn
from torch.utils.data import TensorDataset

WIDTH, BLOCKS, BATCH_SIZE, SLOWDOWN = 512, 4, 3072, 2.3
STEPS, MEASURED = 10, 5


def model() -> nn.Module:
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(BLOCKS)
        )
    )


def samples() -> TensorDataset:
    return TensorDataset(torch.randn(BATCH_SIZE, WIDTH), torch.randn(BATCH_SIZE, WIDTH))


def time_mpt(sharding: str, run: Path) -> float:
    workers = [{"device": "cpu", "threads": 1, "slowdown": slowdown} for slowdown in (1, SLOWDOWN)]
    config = {
        "model": f"{Path(__file__).absolute()}:model",
        "data": {"train": f"{Path(__file__).absolute()}:samples"},
        "loss": "mse",
        "train": {"steps": STEPS, "batch_size": BATCH_SIZE, "eval_every": None},
        "precision": {"mode": "fp32"},
        "distributed": {"workers": workers, "sharding": sharding, "shared_memory": False},
    }
    run.with_suffix(".yaml").write_text(json.dumps(config))
    subprocess.run(
        [MPT, "train", run.with_suffix(".yaml"), "--run-dir", run], check=True, capture_output=True
    )
    events = map(json.loads, (run / "events" / "workers.jsonl").read_text().splitlines())
    return later_steps([end for event in events if event["event"] == "steps" for end in event["seconds"]])


def time_fsdp(run: Path) -> float:
    torch.multiprocessing.spawn(fsdp_worker, (run,), nprocs=2)
    return float(run.with_suffix(".txt").read_text())


def fsdp_worker(rank: int, run: Path) -> None:
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{run}.store", rank=rank, world_size=2)
    net, (inputs, targets) = model(), samples()[rank::2]
    compute = []
    for _ in range(3):  # the slow worker sleeps for its compute, and not for its communication
        start = time.perf_counter()
        F.mse_loss(net(inputs), targets).backward()
        compute.append(time.perf_counter() - start)
    for module in (*net, net):
        fully_shard(module)
    optimizer, ends = torch.optim.AdamW(net.parameters(), fused=True), []
    for _ in range(MEASURED + 2):
        optimizer.zero_grad()
        F.mse_loss(net(inputs), targets).backward()
        optimizer.step()
        time.sleep(rank * (SLOWDOWN - 1) * min(compute))
        ends.append(time.perf_counter())
    if rank == 1:
        run.with_suffix(".txt").write_text(str(later_steps(ends)))
    dist.destroy_process_group()


def later_steps(ends: list[float]) -> float:
    return statistics.median(after - before for before, after in pairwise(ends[-MEASURED - 1 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(parser.parse_args().rounds):
            seconds = {s: time_mpt(s, Path(folder, f"{s}{number}")) for s in ("none", "optimizer", "full")}
            rounds.append(seconds | {"FSDP2": time_fsdp(Path(folder, f"fsdp{number}"))})
            print(
                "seconds a step:",
                {name: round(value, 3) for name, value in rounds[-1].items()},
                file=sys.stderr,
            )
    for ours, theirs in ("optimizer", "none"), ("full", "FSDP2"):
        ratios = [seconds[theirs] / seconds[ours] for seconds in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{ours} against {theirs}: {statistics.median(ratios):.2f}× ({spread})")


if __name__ == "__main__":
    main()

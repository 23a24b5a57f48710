"""The script that start-up and memory are compared with, and the commands that run it and mpt alike.

Under torchrun, `stock_ddp.py MODEL STEPS` trains, and prints the time at which its first step ended.
"""

import itertools
import json
import socket
import sys
import time
from pathlib import Path

BATCH_SIZE, WORKERS = 128, 2
MPT = str(Path(sys.executable).with_name("mpt"))


def torchrun_command(model: str, steps: int) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={WORKERS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, __file__, model, str(steps)]


def mpt_command(model: str, steps: int, run_dir: Path) -> list[str]:
    stand_ins = Path(__file__).absolute().with_name("stand_ins.py")
    config = {
        "model": f"{stand_ins}:{model}",
        "data": {"train": f"{stand_ins}:images"},
        "train": {"steps": steps, "batch_size": BATCH_SIZE},
        "distributed": {"workers": ["cpu"] * WORKERS},
    }
    path = run_dir.with_suffix(".yaml")
    path.write_text(json.dumps(config))
    return [MPT, "train", str(path), "--run-dir", str(run_dir)]


def train(name: str, steps: int) -> None:
    import stand_ins
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(getattr(stand_ins, name)())
    optimizer = torch.optim.AdamW(model.parameters())
    dataset = stand_ins.images()
    loader = DataLoader(dataset, BATCH_SIZE // WORKERS, sampler=DistributedSampler(dataset))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (inputs, targets) in enumerate(itertools.islice(batches, steps)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        if step == 0 and torch.distributed.get_rank() == 0:
            print(time.time(), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))

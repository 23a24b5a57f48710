"""What mpt is compared with: a plain `torch.amp` loop, under DDP where the recipe has several devices.

`python -m benchmarks.gpu_check.plain_loop RECIPE_JSON OUT` writes what it measured to the file OUT.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.gpu_check import workloads
from benchmarks.gpu_check.recipe import BATCHES_AN_EPOCH, LOSS_SCALE, Recipe, Trained
from mpt.devices.local import DTYPES, device_for


def train(rank: int, recipe: Recipe, out: Path) -> None:
    device, size = torch.device(recipe.devices[rank]), len(recipe.devices)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # as under mpt
    torch.manual_seed(0)
    model = getattr(workloads, recipe.model)(recipe.small).to(device)
    if size > 1:
        store = dist.FileStore(str(out.with_suffix(".store")), size)
        dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, fused=True)
    scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, enabled=recipe.precision == "fp16")
    data = getattr(workloads, f"{recipe.model}_data")(recipe.small, recipe.samples)
    sampler = DistributedSampler(data, size, rank, shuffle=False)
    # Collated and pinned beforehand, so that the loop is never waiting for its data.
    batches = list(DataLoader(data, recipe.batch_size // size, sampler=sampler, pin_memory=on_gpu))

    losses, seconds = [], []
    for step in range(recipe.steps):
        inputs, targets = (part.to(device, non_blocking=True) for part in batches[step % BATCHES_AN_EPOCH])
        optimizer.zero_grad()
        with torch.autocast(device.type, DTYPES[recipe.precision], enabled=recipe.precision != "fp32"):
            loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
        # The loop never waits for the device, but at the two ends of what is timed.
        if on_gpu and step in (recipe.steps // 4, recipe.steps - 1):
            torch.cuda.synchronize()
        seconds.append(time.perf_counter())

    mean, peak = torch.stack(losses) / size, torch.tensor(device_for(device).used_memory()[1], device=device)
    if size > 1:
        dist.all_reduce(mean)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        dist.destroy_process_group()
    if rank == 0:
        out.write_text(json.dumps(dataclasses.asdict(Trained(mean.tolist(), seconds, int(peak)))))


if __name__ == "__main__":
    given, path = Recipe(**json.loads(sys.argv[1])), Path(sys.argv[2])
    if len(given.devices) == 1:
        train(0, given, path)
    else:
        torch.multiprocessing.spawn(train, (given, path), len(given.devices))

"""What mpt is compared with: stock DDP, Accelerate and Lightning as their guides have it, and a tuned loop.

All run with glibc's default allocator and unpinned threads, as a script under torchrun does, and with
their logging, progress bars and checkpoints off.
"""

import contextlib
import copy
import dataclasses
import json
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from mpt import cache
from mpt.bench.trial import Trial
from mpt.bench.workload import Workload, write_events
from mpt.distributed.group import Group
from mpt.runs.folder import RunFolder

PROBE_PASSES = 5


def run_baseline(trial: Trial, group: Group, folder: Path) -> None:
    """Train, and write the events that mpt would, so that one reader times both."""
    work = Workload.build(trial.config, group.rank, group.size)
    tuned = trial.runner == "hand-tuned"
    mode = _fastest_mode(work, tuned, folder.parent) if group.rank == 0 else (False, False)
    work.bf16, work.channels_last = group.broadcast(mode)
    runners = {"DDP": stock_ddp, "Accelerate": accelerate, "Lightning": lightning, "hand-tuned": hand_tuned}
    start = time.perf_counter()
    runners[trial.runner](work, trial.workers[group.rank].slowdown)
    losses = torch.stack(group.gather(torch.stack(work.losses).float())).mean(0).tolist()
    if group.rank == 0:
        seconds = [moment - start for moment in work.times]
        write_events(
            RunFolder(folder), work.model, work.config, "bf16" if work.bf16 else "fp32", seconds, losses
        )


def stock_ddp(work: Workload, slowdown: float) -> None:
    model = DistributedDataParallel(work.model) if work.workers > 1 else work.model
    _plain_loop(work, model, work.optimizer(slowdown), _sharded_loader(work))


def hand_tuned(work: Workload, slowdown: float) -> None:
    model: nn.Module = _laid_out(work)
    if work.workers > 1:
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
        )
    own = slice(work.rank, None, work.workers)
    batches = zip(work.inputs.split(work.share)[own], work.targets.split(work.share)[own], strict=True)
    _plain_loop(work, model, work.optimizer(slowdown, fused=True), batches)


def accelerate(work: Workload, slowdown: float) -> None:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()  # it allows one precision a process
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if work.bf16 else "no")
    optimizer = work.optimizer(slowdown)
    scheduler = work.scheduler(optimizer)
    loader = DataLoader(TensorDataset(work.inputs, work.targets), batch_size=work.share)
    model, optimizer, loader = accelerator.prepare(work.model, optimizer, loader)
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = work.loss(model(inputs), targets)
        accelerator.backward(loss)
        if work.config.train.max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), work.config.train.max_grad_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        work.record(loss)


def lightning(work: Workload, slowdown: float) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return work.loss(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, outputs: dict[str, Tensor], *_: object) -> None:
            work.record(outputs["loss"])

        def configure_optimizers(self) -> object:
            optimizer = work.optimizer(slowdown)
            if scheduler := work.scheduler(optimizer):
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
            return optimizer

    Trainer(
        accelerator="cpu",
        devices=work.workers,
        strategy="ddp" if work.workers > 1 else "auto",
        precision="bf16-mixed" if work.bf16 else "32-true",
        gradient_clip_val=work.config.train.max_grad_norm,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), _sharded_loader(work))


def _sharded_loader(work: Workload) -> DataLoader[tuple[Tensor, ...]]:
    dataset = TensorDataset(work.inputs, work.targets)
    return DataLoader(
        dataset, work.share, sampler=DistributedSampler(dataset, work.workers, work.rank, shuffle=False)
    )


def _plain_loop(
    work: Workload, model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Iterable[Tensor]]
) -> None:
    scheduler, max_norm = work.scheduler(optimizer), work.config.train.max_grad_norm
    autocast = work.autocast() if work.bf16 else contextlib.nullcontext()
    for inputs, targets in batches:
        optimizer.zero_grad()
        with autocast:
            loss = work.loss(model(inputs), targets)
        loss.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        work.record(loss)


def _laid_out(work: Workload) -> nn.Module:
    if work.channels_last:
        work.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if work.inputs.ndim == 4:
            work.inputs = work.inputs.contiguous(memory_format=torch.channels_last)
    return work.model


def _fastest_mode(work: Workload, tuned: bool, notes: Path) -> tuple[bool, bool]:
    """(bf16, channels_last), by timing passes once a benchmark. All baselines use torch's autocast."""
    key = cache.digest([work.config.model.model_dump(), work.share, torch.get_num_threads(), tuned])
    note = notes / f"mode-{key}.json"
    if note.exists():
        bf16, channels_last = json.loads(note.read_text())
        return bf16, channels_last
    layouts = (False, True) if tuned and any(p.ndim == 4 for p in work.model.parameters()) else (False,)
    best, choice = float("inf"), (False, False)
    for bf16 in (False, True):
        for channels_last in layouts[::-1]:
            if (seconds := _pass_seconds(work, bf16, channels_last, best)) < best:
                best, choice = seconds, (bf16, channels_last)
    note.write_text(json.dumps(choice))
    return choice


def _pass_seconds(work: Workload, bf16: bool, channels_last: bool, best: float) -> float:
    inputs, targets = work.inputs[: work.share], work.targets[: work.share]
    probe = dataclasses.replace(
        work, model=copy.deepcopy(work.model), inputs=inputs, bf16=bf16, channels_last=channels_last
    )
    model, times = _laid_out(probe), [float("inf")]
    try:
        while len(times) <= PROBE_PASSES and (len(times) <= 2 or min(times) < 2 * best):
            start = time.perf_counter()
            with probe.autocast():
                loss = probe.loss(model(probe.inputs), targets)
            loss.backward()
            times.append(time.perf_counter() - start)
    except RuntimeError:  # such as a `view` that channels_last breaks; a real fault comes back in training
        return float("inf")
    return min(times)

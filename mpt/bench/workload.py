"""A config's model, batches and optimizer as plain torch objects, for the baselines to train."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.config import Config
from mpt.data.batches import input_and_target
from mpt.data.loading.order import SampleOrder
from mpt.errors import InputError
from mpt.optim.schedule import build_schedule
from mpt.runs.events import Started, Steps, WorkerPlan
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from mpt.tasks.build import build_data, build_model
from mpt.tasks.losses import ELEMENTWISE

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


@dataclass
class Workload:
    """`inputs` and `targets` hold the whole run's batches end to end, in the order that mpt takes them."""

    config: Config
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    schedule: Callable[[int], float]
    rank: int
    workers: int
    bf16: bool = False
    channels_last: bool = False
    times: list[float] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)

    @classmethod
    def build(cls, config: Config, rank: int, workers: int) -> "Workload":
        data, steps = build_data(config), config.train.steps or 0
        model = build_model(config, data).module
        order = SampleOrder(
            data.train.size,
            config.train.batch_size_for(),
            seed=config.seed,
            shuffle=config.data.shuffle,
            drop_last=True,
            weights=data.sample_weights,
        )
        pairs = [
            input_and_target(data.train.fetch(order.batch(s), order.augmentation_key(s)))
            for s in range(steps)
        ]
        try:
            inputs, targets = (torch.cat(column) for column in zip(*pairs, strict=True))
        except (TypeError, RuntimeError):
            raise InputError("--peers needs samples of (input, target) tensors, each of one shape") from None
        schedule = build_schedule(config, order.steps_per_epoch, steps)
        return cls(config, model, inputs, targets, schedule, rank, workers)

    @property
    def share(self) -> int:
        return self.config.train.batch_size_for() // self.workers

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bf16)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if isinstance(self.config.loss, str) and self.config.loss in ELEMENTWISE:
            return ELEMENTWISE[self.config.loss](output, target.reshape(output.shape).float())
        if output.ndim == 3:
            output, target = output.flatten(0, 1), target.flatten(0, 1)
        return F.cross_entropy(output, target)

    def optimizer(self, slowdown: float, **options: Any) -> torch.optim.Optimizer:
        section = self.config.optimizer
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = OPTIMIZERS[str(section.name)](trainable, **section.options(), **options)
        if slowdown > 1:
            Slowdown(slowdown).attach(self.model, optimizer)
        return optimizer

    def scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR | None:
        section = self.config.schedule
        if section.name == "constant" and section.warmup is None:
            return None
        return torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)

    def record(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())
        self.times.append(time.perf_counter())


def write_events(
    folder: RunFolder,
    model: nn.Module,
    config: Config,
    precision: str,
    seconds: list[float],
    losses: list[float | None],
) -> None:
    """Write a peer's steps as mpt would its own, so that one reader times both."""
    count, parameters = len(seconds), list(model.parameters())
    device, threads = str(parameters[0].device), torch.get_num_threads()
    started = Started(
        step=0,
        total_steps=count,
        steps_per_epoch=count,
        batch_size=config.train.batch_size_for(),
        train_samples=count * config.train.batch_size_for(),
        val_samples=None,
        parameters=sum(p.numel() for p in parameters),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        policy="ddp",
        link="none",
        channels_last=False,
        workers=[
            WorkerPlan(rank=0, host="", device=device, hardware="", threads=threads, precision=precision)
        ],
    )
    with contextlib.closing(EventWriter(folder.worker_events)) as writer:
        writer.write(started)
        writer.write(Steps(step=list(range(1, count + 1)), seconds=seconds, loss=losses, lr=[], grad_norm=[]))


class Slowdown:
    """mpt's rehearsal rule, as hooks: sleep (factor − 1) × the time of the passes and the optimizer.

    DDP waits for its peers inside `backward`, so the sleep comes just before the last gradient is
    handed over, and that wait is not multiplied.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._started = self._owed = 0.0

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        model.register_forward_pre_hook(self._start)
        optimizer.param_groups[0]["params"][0].register_hook(self._sleep)
        optimizer.register_step_pre_hook(self._start)
        optimizer.register_step_post_hook(self._stop)

    def _start(self, *_: object) -> None:
        self._started = time.perf_counter()

    def _stop(self, *_: object) -> None:
        self._owed += (self._factor - 1) * (time.perf_counter() - self._started)

    def _sleep(self, _: Tensor) -> None:
        self._stop()
        start = time.perf_counter()
        time.sleep(max(self._owed, 0.0))
        self._owed = max(self._owed - (time.perf_counter() - start), -0.001)  # oversleeping is paid back
        self._start()

"""The dry run of a model that fits a worker only once it is sharded."""

import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from mpt.devices.local import DTYPES
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.group import Group
from mpt.engine.clock import Clock
from mpt.engine.micro_batch import MicroBatch
from mpt.engine.profile import WorkerProfile
from mpt.engine.sharding import ShardedModel
from mpt.errors import InputError
from mpt.precision.autocast import is_native
from mpt.precision.choice import Choice
from mpt.precision.mode import Precision
from mpt.training.setup.build import Setup
from mpt.training.setup.dry_run import DryRun
from mpt.training.setup.pass_size import choose_pass_tokens, token_budget
from mpt.worker.job import Job


class ShardedDryRun(DryRun):
    """There is no room to compare precisions by their gradients, so `auto` goes by the hardware."""

    sharded: ShardedModel

    def __init__(self, job: Job, setup: Setup, group: Group, clock: Clock, events: EventQueue) -> None:
        super().__init__(job, setup, group.size, events)
        self._choice = self._choose_precision()
        self._precision, plan = self._choice.precision, setup.plan
        self._wrap_modules()
        if plan.sharding == "full":  # FSDP2 would take the check's gradients away, so it runs on the host
            events.announce(*setup.objective.prepare(self._model))
        self.sharded = ShardedModel(
            self._config, plan, self._model, self._precision, group, setup.backend, clock
        )

    def run(self) -> tuple[Precision, WorkerProfile]:
        with self.sharded.running_alone():
            return super().run()

    def _choose_precision(self) -> Choice:
        setup, name, reason = self._setup, self._earlier or self._requested, "as set"
        if name == "auto":
            halves = ("bf16", "fp16") if setup.device.type == "cuda" else ("bf16",)
            native = (each for each in halves if is_native(setup.device, DTYPES[each]))
            name = next(native, setup.fitting_precisions[0])
            reason = "by the hardware; a sharded model has no room to compare precisions"
        return Choice(Precision(name, setup.device, self._config.precision.fp32_ops), reason)

    def _prepare_model(self) -> None:
        """The model is in place already."""

    def _prepare_task(self, share: int) -> None:
        setup, tokens = self._setup, self._config.train.micro_batch_tokens
        if setup.plan.sharding != "full":
            self._events.announce(*setup.objective.prepare(self._model))
        if not self._by_tokens:
            return
        # Where every pass costs a round of communication, the largest that fits is the fastest.
        if setup.plan.sharding != "full" and setup.plan.keeps_gradients:
            tokens = choose_pass_tokens(setup, share, self._precision.name, self._time_warm)
        self._budget = token_budget(setup, None if tokens == "auto" else tokens)

    def _measure(self, size: int) -> WorkerProfile:
        sample = self._pass(size)
        with _refusing_writes(self._model):
            live, scalars = self._observe(sample)
        seconds = 0.0 if self._forward.source.in_memory else self._time(sample)
        return WorkerProfile(
            plan=self._plan(self._choice, self._loader_workers(sample, seconds)),
            by_tokens=self._by_tokens,
            requested=self._requested,
            launch=f"{socket.gethostname()} {self._job.scratch}",
            layout_seconds=None,
            live_buffers=live,
            scalars=scalars,
            fixed_seconds=0.0,
            writes_weights=False,
        )

    def _run(self, sample: MicroBatch) -> list[str]:
        with contextlib.ExitStack() as hooks:
            for parameter in self._model.parameters():
                if parameter.requires_grad:  # there is no room for all gradients at once
                    hook = parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
                    hooks.enter_context(hook)
            return super()._run(sample)


@contextlib.contextmanager
def _refusing_writes(model: nn.Module) -> Iterator[None]:
    """A worker's write to its copy of a sharded weight would be lost at the next update."""
    before: dict[str, str] = {}

    def compare(prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters(prefix, recurse=False):
            mark = repr(weight.detach().sum().item()) if weight.is_floating_point() else ""
            if before.setdefault(name, mark) != mark:
                raise InputError(
                    f"model: its forward pass writes to {name}, and a sharded run would lose that change. "
                    "Set distributed.sharding=none, or keep that value in a buffer."
                )

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(compare, name)))
                hooks.enter_context(module.register_forward_hook(partial(compare, name), prepend=True))
        yield

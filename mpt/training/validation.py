"""Validation over all workers, each sample once, and the user's previews."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mpt.config.targets import load_target
from mpt.data.batches import to_device
from mpt.data.source import Source
from mpt.distributed.group import Group
from mpt.runs.events import Previewed
from mpt.runs.folder import RunFolder
from mpt.training.ema import MovingAverage
from mpt.training.passes import seed_generators
from mpt.training.replica import Replica
from mpt.worker.context import Phase, WorkerContext
from mpt.worker.job import Job

_VALIDATION, _PREVIEW = -1, -2  # in place of a step, in the seed


@dataclass
class _Tally:
    """Sums in float64, left on the device until the end."""

    weighted: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, Any] = field(default_factory=dict)
    cut_short: bool = False

    def add(self, weighted: dict[str, Any], weights: dict[str, Any], sums: dict[str, Any]) -> None:
        for total, more in (self.weighted, weighted), (self.weights, weights), (self.sums, sums):
            for name, value in more.items():
                total[name] = total.get(name, 0) + value

    def to_cpu(self) -> "_Tally":
        parts = (
            {name: value.cpu() for name, value in part.items()}
            for part in (self.weighted, self.weights, self.sums)
        )
        return _Tally(next(parts), next(parts), next(parts), self.cut_short)


class Validator:
    def __init__(
        self,
        job: Job,
        group: Group,
        life: WorkerContext,
        replica: Replica,
        source: Source | None,
        ema: MovingAverage | None,
    ) -> None:
        self._group, self._life, self._replica, self._source = group, life, replica, source
        self._ema, self._train = ema, job.config.train
        self._folder = RunFolder(job.run_dir)
        self._draw = load_target(job.config.preview, "preview") if job.config.preview else None
        frozen_in_half = any(
            not p.requires_grad and p.is_floating_point() and p.dtype.itemsize == 2
            for p in replica.module.parameters()
        )
        self._in_fp32 = job.config.precision.fp32_validation and not frozen_in_half

    def validate(self, most_batches: int | None = None) -> dict[str, float] | None:
        """The `val_*` metrics, the same on every worker; None if one of them was asked to stop."""
        if self._source is None:
            return {}
        metrics = self._measure(self._source, None, most_batches)
        if metrics is None or self._ema is None:
            return metrics
        averaged = self._measure(self._source, self._ema.average, most_batches)
        if averaged is None:
            return None
        return metrics | {f"val_ema_{name.removeprefix('val_')}": value for name, value in averaged.items()}

    def preview(self, step: int) -> list[Previewed]:
        if self._draw is None or self._group.rank != 0:
            return []
        folder = self._folder.previews(step)
        folder.mkdir(parents=True, exist_ok=True)
        self._life.beat(Phase.EXEMPT)
        seed_generators(self._replica.forward.device, self._replica.forward.seed, _PREVIEW)
        with self._evaluating(None), self._precision():
            self._draw(self._replica.module, folder, step)
        self._life.beat(Phase.WORKING)
        files = sorted(
            str(path.relative_to(self._folder.path)) for path in folder.rglob("*") if path.is_file()
        )
        return [Previewed(step=step, files=files)]

    def _measure(
        self, source: Source, weights: Tensor | None, most_batches: int | None
    ) -> dict[str, float] | None:
        group = self._group
        batches = itertools.islice(source.one_pass(self._batch_size(), group.rank, group.size), most_batches)
        with self._evaluating(weights):
            own = self._tally(batches)
        self._life.beat(Phase.WAITING)
        tallies = group.gather(own.to_cpu())
        self._life.beat(Phase.WORKING)
        if any(tally.cut_short for tally in tallies):
            return None
        total = _Tally()
        for tally in tallies:
            total.add(tally.weighted, tally.weights, tally.sums)
        means = {name: float(value / total.weights[name]) for name, value in total.weighted.items()}
        return self._replica.forward.objective.metrics({"loss": math.nan, **means}, total.sums)

    def _batch_size(self) -> int:
        if self._train.eval_batch_size != "auto":
            return self._train.eval_batch_size
        # What every worker trains on in one pass is sure to fit.
        share = -(-self._train.batch_size // self._group.size)
        self._life.beat(Phase.WAITING)
        return min(share, *self._group.gather(self._replica.micro_batch_size or share))

    def _tally(self, batches: Iterator[tuple[Any, int]]) -> _Tally:
        context, tally = self._replica.forward, _Tally()
        for number, (batch, samples) in enumerate(batches):
            self._life.beat(Phase.WORKING)
            if self._life.stop_signal:
                return _Tally(cut_short=True)
            seed_generators(context.device, context.seed, _VALIDATION, context.rank, number)
            with self._precision():
                output = context.objective.evaluate(context.model, to_device(batch, context.device), samples)
            weight = _wide(output.weight, context.device)
            means = {
                name: _wide(value, context.device)
                for name, value in {**output.scalars, "loss": output.loss}.items()
            }
            tally.add(
                {
                    name: torch.where(weight > 0, mean * weight, 0.0).reshape(())
                    for name, mean in means.items()
                },
                dict.fromkeys(means, weight),
                {
                    name: v.detach().double() if v.is_floating_point() else v.long()
                    for name, v in output.sums.items()
                },
            )
        return tally

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._in_fp32 else self._replica.precision.forward()

    @contextlib.contextmanager
    def _evaluating(self, weights: Tensor | None) -> Iterator[None]:
        """The model in eval mode on fp32 weights: its masters, or the given ones."""
        replica = self._replica
        modes = {module: module.training for module in replica.module.modules()}
        replica.module.eval()
        replica.buffers.keep()
        # A CUDA graph overwrites its last output, which the user's code may still hold.
        graphed = self._train.compile in ("reduce-overhead", "max-autotune")
        try:
            with (
                torch.compiler.set_stance("force_eager") if graphed else contextlib.nullcontext(),
                torch.no_grad(),
                replica.masters.swapped(replica.masters.storage.weights if weights is None else weights),
            ):
                yield
        finally:
            replica.buffers.roll_back()
            for module, training in modes.items():
                module.training = training


def _wide(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)

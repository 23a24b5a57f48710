"""Measuring one worker by trial passes: which optimizations and precisions are right for it, and what fits.

A model that the worker will not hold whole visits the device a block at a time, so every arrangement is
measured alike. What changes only speed, such as the shares and the size of a pass, is left to real steps.
"""

import contextlib
import socket
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.cache import digest
from mpt.data.loading.prefetch import choose_loader_workers
from mpt.devices.cores import core_budget
from mpt.devices.kinds import is_host
from mpt.devices.local import DTYPES, device_for, is_out_of_memory
from mpt.distributed.buffers import running_statistics
from mpt.engine.micro_batch import MicroBatch
from mpt.engine.micro_batching import halved
from mpt.engine.token_budget import PassSizeSearch, TokenBudget
from mpt.errors import InputError
from mpt.fastpath.path import Optimization
from mpt.models.stages import Cut, check_stage
from mpt.precision.choice import Choice, choose_precision, precision_notes
from mpt.precision.layout import measure_channels_last
from mpt.precision.mode import Precision
from mpt.precision.placement import FrozenWeights, stored_precision
from mpt.precision.probe import Probe, without_dropout
from mpt.precision.replay import replaying
from mpt.runs.events import Compared, WorkerPlan
from mpt.training.monitoring.busy_cores import busy_cores_notes, scheduler_seconds
from mpt.training.plan import Measured
from mpt.training.setup.host_model import HostModel
from mpt.training.setup.load import Loaded, Worker
from mpt.training.setup.users_code import runs_users_code
from mpt.training.split_check import SplitCheck, SplitEffects
from mpt.worker.context import Phase
from mpt.worker.retry import MemoryRetry, RetryNeeded

# A CPU is kept busy by this many tokens, or by this many samples of a pretrained model's other inputs.
CPU_TRIAL_TOKENS, CPU_TRIAL_SAMPLES = 320, 8
SHORT_PASS_SECONDS = 0.05  # in a longer pass, the fixed cost is too small a part to matter


def measure(worker: Worker, loaded: Loaded, host_model: HostModel) -> Measured:
    """Run the trial passes. The model and the user's code are left as they were."""
    worker.context.beat(Phase.EXEMPT)
    scheduled = scheduler_seconds()
    with worker.memory_limit(), host_model.on_device() as frozen:
        trials = _Trials(worker, loaded, host_model, frozen)
        cut: Cut | str | None = None
        with loaded.forward.code_preserved():
            trials.check_fast_path()
            probe, choice = trials.choose_precision_that_fits()
            measured = trials.describe(probe, choice)
            if host_model.memory.sharding == "pipeline":
                cut = trials.cut_stage(probe.precision(choice.name), measured.live_buffers)
        effects = SplitEffects()
        if worker.group.rank == 0 and runs_users_code(worker.job.config):
            batch, precision = loaded.order.batch(loaded.trial_step), probe.precision(choice.name)
            most, whole = measured.worker.micro_batch_size, host_model.stays_whole
            effects = SplitCheck(loaded.forward, batch, loaded.least_samples, most, precision, whole).run()
    worker.events.send(*busy_cores_notes(measured.worker, scheduled, scheduler_seconds()))
    worker.context.beat(Phase.LOADING)
    if cut and (reasons := [each for each in worker.group.gather(cut) if isinstance(each, str)]):
        section = worker.job.config.distributed
        if section.sharding == "auto" and not section.counts_blocks:
            message = (
                f"This model cannot run as a pipeline: {reasons[0]}. The workers start again without one."
            )
            raise RetryNeeded(MemoryRetry(message=message, no_stages=reasons[0]))
        raise InputError(
            f"distributed.sharding: this model cannot run as a pipeline: {reasons[0]}. "
            "Set distributed.sharding to optimizer or full, or distributed.offload to frozen."
        )
    balances_experts = bool(loaded.data.task.fast_path) and "aux_loss" in measured.scalars
    effects = replace(effects, balances_experts=balances_experts)
    return replace(measured, split_effects=effects, cut=cut if isinstance(cut, Cut) else None)


@dataclass
class _TrialPass:
    """A micro-batch as the probe runs it, and the names of what it has logged."""

    micro_batch: MicroBatch
    scalars: tuple[str, ...] = ()

    def __call__(self) -> Tensor:
        output = self.micro_batch.replay()
        self.scalars = tuple(output.scalars)
        return output.loss if output.weight else output.loss.new_zeros(())  # as training discards it


class _Trials:
    def __init__(self, worker: Worker, loaded: Loaded, host_model: HostModel, frozen: FrozenWeights) -> None:
        self._worker, self._loaded, self._host_model, self._frozen = worker, loaded, host_model, frozen
        config = self._config = worker.job.config
        self._device, self._source = device_for(worker.device), loaded.data.train
        self._memory = memory = host_model.memory.workers[worker.group.rank]
        self._fitting = [name for name in DTYPES if name != "fp32" or not memory.needs_half]
        self._stored = stored_precision(loaded.model)
        self._before = self._before_the_resume()
        same = self._before.get("requested") == worker.spec.precision
        earlier = self._before["precision"] if same and self._before["precision"] in self._fitting else None
        self._named: str = earlier or worker.spec.precision
        self._samples = worker.spec.micro_batch_size or (
            None if memory.micro_batch_tokens else memory.micro_batch_size
        )
        if self._samples is not None and self._samples < loaded.least_samples:
            raise InputError(
                f"micro_batch_size is {self._samples}, and a pass needs {loaded.least_samples} samples "
                "(train.min_micro_batch_size, which is 2 with BatchNorm)"
            )
        # A user's `step` may depend on what it gets together, so its passes are not cut by length.
        wanted = config.model.hf and config.step is None and config.train.micro_batch_tokens is not None
        self._by_tokens = bool(wanted) and self._source.has_lengths()
        self._budget: TokenBudget | None = None
        self._pass_size_key: str | None = None
        self._pass: _TrialPass

    def check_fast_path(self) -> None:
        """Find the optimizations that keep this model's loss, in the precision that it was loaded in."""
        if self._config.model.hf is None:
            return
        task, name = self._loaded.data.task, self._named
        if name == "auto":
            native = (each for each in self._fitting if self._device.is_native(DTYPES[each]))
            stored = self._stored if self._stored in self._device.native_halves() else None
            name = stored or next(native, self._fitting[0])
        try:
            self._place(name)
            self._worker.events.announce(*task.prepare(self._loaded.model))
        except RuntimeError as error:
            if is_out_of_memory(error):
                halved(1, 1, self._worker.group.rank, error)  # raises: the check's few tokens are the least
            raise
        if self._by_tokens and (tokens := self._pass_tokens()):
            self._budget = TokenBudget(
                self._source, tokens, Optimization.JOINED.value in self._optimizations()
            )

    def choose_precision_that_fits(self) -> tuple[Probe, Choice]:
        """Choose the precision, and run a pass in it. Passes are made smaller while memory runs out."""
        least, rank = self._loaded.least_samples, self._worker.group.rank
        while True:
            indices = self._trial_samples()
            try:
                return self._choose(indices)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not (self._budget and (note := self._budget.shrink(indices, least, rank))):
                    self._samples, note = halved(len(indices), least, rank, error)
            self._worker.events.send(note)
            self._device.recover_memory()

    def describe(self, probe: Probe, choice: Choice) -> Measured:
        """Return all that the plan must know of this worker."""
        worker, config, spec, model = self._worker, self._config, self._worker.spec, self._loaded.model
        named = worker.precision_key if spec.precision != "auto" else None
        notes = precision_notes(
            probe, choice, named, "fp32" in self._fitting and self._stored in (None, "fp32")
        )
        worker.events.send(*(replace(note, rank=worker.group.rank) for note in notes))
        self._place(choice.name)
        layout = None
        if config.train.channels_last == "auto" and self._host_model.stays_whole:
            layout = measure_channels_last(probe, choice.name)
        loader_workers = self._loader_workers(probe, choice.name)
        known = self._source.lengths is not None or self._source.tokens_per_sample is not None
        if loader_workers and not known and config.train.micro_batch_tokens == "auto":
            # Or every sample would be loaded here, for its length.
            self._by_tokens, self._budget = False, None
        plan = WorkerPlan(
            rank=worker.group.rank,
            host=socket.gethostname(),
            device=spec.device,
            hardware=self._device.describe().name,
            threads=spec.threads,
            precision=choice.name,
            emulated=probe.precision(choice.name).emulated,
            precision_reason=choice.reason,
            pass_seconds=choice.pass_seconds,
            micro_batch_size=self._samples,
            micro_batch_tokens=self._budget.tokens if self._budget else None,
            fast_path=self._optimizations(),
            loader_workers=loader_workers,
            spare_cores=self._spare_cores(),
            slowdown=spec.slowdown,
        )
        saved = set(model.state_dict(keep_vars=True))
        return Measured(
            worker=plan,
            requested=spec.precision,
            launch=f"{socket.gethostname()} {worker.job.scratch}",
            layout_seconds=layout,
            live_buffers=sorted((running_statistics(model) | probe.changed_buffers) & saved),
            writes_weights=probe.writes_weights,
            scalars=list(self._pass.scalars),
            by_tokens=self._by_tokens,
            pass_size_key=self._pass_size_key,
            fixed_seconds=self._fixed_seconds(probe, choice.name),
        )

    def cut_stage(self, precision: Precision, live_buffers: Collection[str]) -> Cut | str:
        """Return this worker's stage of the model, or why the model cannot be cut there."""
        loaded, own, trial = self._loaded, self._memory, self._pass.micro_batch
        # Two kinds of GPU may draw other numbers from one seed, so there no draw may precede the blocks.
        same_draws = all(self._worker.group.gather(self._device.is_host))

        def run(as_stage: bool) -> Tensor:
            number = int(as_stage and not same_draws)
            micro_batch = MicroBatch(loaded.forward, trial.step, 0, number, trial.indices, trial.batch)
            with (
                loaded.forward.code_preserved(),
                replaying(loaded.model, precision),
                without_dropout(loaded.model),
                precision.forward(),
            ):
                return micro_batch.forward()

        blocks = range(own.first_block, own.first_block + own.blocks)
        return check_stage(loaded.model, blocks, self._worker.device, run, live_buffers)

    def _choose(self, indices: np.ndarray) -> tuple[Probe, Choice]:
        probe, self._pass = self._probe(indices)
        whole = self._host_model.stays_whole
        with contextlib.nullcontext() if whole else _refusing_writes(self._loaded.model):
            if self._worker.job.check and whole:
                trials = probe.compare(self._fitting)
                self._worker.events.send(Compared(rank=self._worker.group.rank, trials=trials))
            if self._named == "auto":
                choice = choose_precision(probe, self._fitting, self._stored, compares=whole)
            elif self._worker.spec.precision == "auto":
                choice = Choice(self._named, "as chosen before the resume")
            else:
                choice = Choice(self._named, "as configured")
            if not probe.has_run or choice.name in choice.rejected:
                probe.run(choice.name)
        return probe, choice

    def _probe(self, indices: np.ndarray) -> tuple[Probe, _TrialPass]:
        loaded, precision = self._loaded, self._config.precision
        trial = _TrialPass(MicroBatch(loaded.forward, loaded.trial_step, 0, 0, indices).loaded())
        key = [len(indices), loaded.identity["config"]["data"]]
        return Probe(loaded.model, trial, self._worker.device, precision, key, self._place), trial

    def _place(self, precision: str) -> None:
        with self._host_model.reading_weights():
            if self._named != "auto" and not self._worker.job.check and self._host_model.stays_whole:
                self._frozen.settle(precision)  # no other precision is tried, so the loaded tensors may go
            else:
                self._frozen.place(precision)

    def _trial_samples(self) -> np.ndarray:
        """Return this worker's share of the first batch, or as little of it as shows the same."""
        loaded, least = self._loaded, self._loaded.least_samples
        size = max(least, -(-loaded.order.batch_size // self._worker.group.size))
        indices = loaded.order.batch(loaded.trial_step)[: min(size, self._samples or size)]
        compares = self._named == "auto" and self._stored not in self._device.native_halves()
        if not self._budget:
            few = self._device.is_host and self._config.model.hf and not runs_users_code(self._config)
            return indices[: max(least, CPU_TRIAL_SAMPLES)] if few else indices
        tokens = min(self._budget.tokens, CPU_TRIAL_TOKENS) if self._device.is_host else self._budget.tokens
        # A stage has room for a whole pass through its own blocks, and a trial goes through all of them.
        is_stage = self._host_model.memory.sharding == "pipeline"
        if not is_stage and (self._worker.job.check or (compares and self._device.native_halves())):
            return replace(self._budget, tokens=tokens).cut(indices, None, least)[-1]
        return indices[np.argsort(self._source.lengths_of(indices), kind="stable")[:least]]

    def _pass_tokens(self) -> int | None:
        """Return the most tokens in a pass at first. A GPU takes as many as fit, and a CPU tries sizes."""
        given, plan = self._config.train.micro_batch_tokens, self._host_model.memory
        if given == "auto":
            # A resumed run keeps its size, so that it rounds as it would have.
            given = self._before.get("micro_batch_tokens") if plan.sharding != "pipeline" else None
            # Where every pass costs a transfer, the largest that fits is the fastest.
            free = (
                plan.sharding in ("none", "optimizer") and plan.keeps_gradients and plan.offload != "frozen"
            )
            if not given and free and self._device.is_host:
                config, spec = self._loaded.identity["config"], self._worker.spec
                key = digest(
                    [self._device.describe().name, torch.__version__, spec, config["model"], config["data"]]
                )
                given = PassSizeSearch.remembered(key)
                self._pass_size_key = None if given else key
                given = given or PassSizeSearch.FIRST_TOKENS
        return min(filter(None, (given, self._memory.micro_batch_tokens)), default=None)

    def _optimizations(self) -> list[str]:
        path = self._loaded.data.task.fast_path
        return path.names if path else []

    def _before_the_resume(self) -> dict[str, Any]:
        """Return what the checkpoint says of this rank, if it had the same hardware."""
        checkpoint, rank = self._loaded.checkpoint, self._worker.group.rank
        before = checkpoint.state["workers"][rank : rank + 1] if checkpoint else []
        return before[0] if before and before[0]["hardware"] == self._device.describe().name else {}

    def _fixed_seconds(self, probe: Probe, precision: str) -> float:
        """Return the cost of a pass whatever its samples, which the shares of a small model depend on."""
        indices = self._pass.micro_batch.indices
        few = max(len(indices) // 4, self._loaded.least_samples)
        if self._worker.group.size == 1 or self._config.model.hf or not self._host_model.stays_whole:
            return 0.0
        if few >= len(indices) or (long := probe.seconds(precision)) > SHORT_PASS_SECONDS:
            return 0.0
        short = min(self._probe(indices[:few])[0].time(precision), long)
        return max(0.0, short - few * (long - short) / (len(indices) - few)) * self._worker.spec.slowdown

    def _loader_workers(self, probe: Probe, precision: str) -> int:
        """Loaders are forked before anything else is opened, so their number cannot wait for real steps."""
        source, indices = self._source, self._pass.micro_batch.indices
        if (given := self._config.data.loader_workers) != "auto":
            return given if source.size is not None else min(given, 1)
        if source.in_memory or not self._spare_cores() or not source.suits_loaders():
            return 0
        start = time.perf_counter()
        # A stream remembers its first samples.
        source.fetch(indices if source.size else indices + len(indices), 0)
        fetch_seconds = time.perf_counter() - start
        return choose_loader_workers(source, fetch_seconds, probe.time(precision), self._spare_cores())

    def _spare_cores(self) -> int:
        specs = self._worker.job.workers
        busy = sum(spec.threads if is_host(spec.device) else 1 for spec in specs)
        return max(0, core_budget() - busy) // len(specs)


@contextlib.contextmanager
def _refusing_writes(model: nn.Module) -> Iterator[None]:
    """Refuse a forward pass that writes to a weight. A worker's write to its copy would be lost."""
    before: dict[tuple[str, torch.dtype], str] = {}

    def compare(prefix: str, module: nn.Module, *_: Any) -> None:
        for name, weight in module.named_parameters(prefix, recurse=False):
            mark = repr(weight.detach().sum().item()) if weight.is_floating_point() else ""
            if before.setdefault((name, weight.dtype), mark) != mark:
                raise InputError(
                    f"model: its forward pass writes to {name}, and a sharded run would lose that change. "
                    "Set distributed.sharding=none and distributed.offload=none, or keep that value in a "
                    "buffer."
                )

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(compare, name)))
                hooks.enter_context(module.register_forward_hook(partial(compare, name), prepend=True))
        yield

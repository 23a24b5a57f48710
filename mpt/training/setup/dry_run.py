"""A dry run on the first batch. It fails early, and measures what `auto` needs to choose."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from mpt.data.loading.prefetch import choose_loader_workers
from mpt.devices.cores import core_budget
from mpt.devices.local import DTYPES, is_out_of_memory
from mpt.distributed.buffers import running_statistics
from mpt.distributed.event_queue import EventQueue
from mpt.engine.micro_batch import MicroBatch
from mpt.engine.micro_batching import halved
from mpt.engine.profile import WorkerProfile
from mpt.engine.sharding import ShardedModel
from mpt.engine.token_budget import TokenBudget
from mpt.errors import InputError
from mpt.memory.startup import releasing_files_if_capped
from mpt.precision.autocast import is_native
from mpt.precision.choice import Choice, choose_precision, measure_channels_last, tf32_notes
from mpt.precision.compare import compare_precisions
from mpt.precision.layout import to_channels_last
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules, keep_fp32
from mpt.precision.placement import FrozenWeights
from mpt.precision.replay import preserved
from mpt.precision.weight_writes import WeightWrites
from mpt.runs.events import Compared, WorkerPlan
from mpt.training.setup.build import Setup
from mpt.training.setup.pass_size import choose_pass_tokens, sizes_by_tokens, token_budget
from mpt.training.setup.split_check import SplitCheck, SplitEffects
from mpt.training.setup.users_code import runs_users_code
from mpt.worker.job import Job

CPU_PROBE_TOKENS = 320  # enough to keep a CPU busy. A full pass would only make the start slower
TIMING_SECONDS = 0.15  # to spend on repeats of one measurement


class DryRun:
    sharded: ShardedModel | None = None

    def __init__(self, job: Job, setup: Setup, workers: int, events: EventQueue) -> None:
        self._job, self._config, self._setup = job, job.config, setup
        self._forward, self._workers, self._events = setup.forward, workers, events
        self._model = setup.model
        self._requested = setup.spec.precision
        self._earlier = self._earlier_choice()
        self._micro = setup.spec.micro_batch_size
        self._precision: Precision
        self.split_effects = SplitEffects()  # rank 0 measures them
        self._watching: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._budget: TokenBudget | None = None
        self._by_tokens = sizes_by_tokens(setup)

    def run(self) -> tuple[Precision, WorkerProfile]:
        """Put the frozen weights on the device, and return this worker's precision and what was measured."""
        setup, least = self._setup, self._setup.min_batch_size
        if self._micro is not None and self._micro < least:
            raise InputError(
                f"micro_batch_size is {self._micro}, and a pass needs {least} samples "
                "(train.min_micro_batch_size, which is 2 with BatchNorm)"
            )
        self._prepare_model()
        with self._forward.code_preserved():
            profile = self._measure_what_fits()
        if setup.rank == 0 and runs_users_code(self._config):
            self.split_effects = SplitCheck(setup, self._precision, self._micro).run()
        if setup.objective.task.fast_path and "aux_loss" in profile.scalars:
            self.split_effects = replace(self.split_effects, balances_experts=True)
        return self._precision, profile

    def _measure_what_fits(self) -> WorkerProfile:
        setup, least = self._setup, self._setup.min_batch_size
        size = max(least, -(-self._config.train.batch_size // self._workers))
        size = min(size, self._micro or size, setup.train_data.size or size)
        if self._config.model.hf is not None:
            self._prepare_task(size)
        while True:
            try:
                return self._measure(size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                budget = self._budget
                note = budget.shrink(self._first_samples(size), least, setup.rank) if budget else None
                if note is None:
                    size, note = halved(len(self._first_samples(size)), least, setup.rank, error)
                    self._micro = size
            self._model.zero_grad()
            self._events.send(note)

    def _earlier_choice(self) -> str | None:
        """What `auto` chose before a resume, if this is the same hardware."""
        saved, rank = self._setup.saved, self._forward.rank
        if not saved or rank >= len(saved["workers"]):
            return None
        before = saved["workers"][rank]
        same = (before["hardware"], before["requested"]) == (self._setup.hardware.name, self._requested)
        return (
            str(before["precision"])
            if same and before["precision"] in self._setup.fitting_precisions
            else None
        )

    def _wrap_modules(self) -> None:
        section = self._config.precision
        keep_fp32(self._model, section.fp32_modules)
        if section.gradient_checkpointing:
            checkpoint_modules(self._model, section.gradient_checkpointing)

    def _prepare_model(self) -> None:
        self._wrap_modules()
        self._frozen = FrozenWeights(self._model, self._forward.device, self._config.precision.fp32_modules)
        if (named := self._earlier or self._requested) != "auto":
            with releasing_files_if_capped(self._setup.spec, self._model):
                self._frozen.settle(named)
        self._writes = WeightWrites(self._model)
        self._watching = self._writes.watching

    def _prepare_task(self, share: int) -> None:
        """Check the fast path in the most exact precision at hand, and size passes in the likeliest."""
        setup, named = self._setup, self._earlier or self._requested
        names: list[str] = [named]
        if named == "auto":
            fitting: list[str] = [n for n in ("fp32", "bf16", "fp16") if n in setup.fitting_precisions]
            names = [name for name in fitting if is_native(setup.device, DTYPES[name])][:2] or fitting[:1]
        try:
            self._place_frozen(names[0])
            notes = setup.objective.prepare(self._model)
        except RuntimeError as error:
            if is_out_of_memory(error):
                halved(1, 1, setup.rank, error)  # raises: nothing is smaller than the check's few tokens
            raise
        self._events.announce(*notes)
        if self._by_tokens:
            self._place_frozen(names[-1])
            self._precision = Precision(names[-1], setup.device, self._config.precision.fp32_ops)
            self._budget = token_budget(setup, choose_pass_tokens(setup, share, names[-1], self._time_warm))
            self._model.zero_grad()

    def _place_frozen(self, precision: str) -> None:
        with releasing_files_if_capped(self._setup.spec, self._model):
            self._frozen.place(precision)

    def _time_warm(self, indices: np.ndarray) -> float:
        """The first pass of a new size pays for fresh memory, so it is not the one that is timed."""
        sample = MicroBatch(self._forward, 0, 0, 0, indices).loaded()
        with preserved(self._model, self._forward.device):
            self._run(sample)
        return self._time(sample)

    def _first_step(self) -> int:
        """A stream is read from where it resumes, since it cannot go back."""
        saved = self._setup.saved
        return saved["step"] if saved and self._setup.train_data.size is None else 0

    def _first_samples(self, size: int) -> np.ndarray:
        order = self._setup.order
        indices = order.batch(self._first_step())[:size]
        if (budget := self._budget) is None:
            return indices
        if self._forward.device.type == "cpu":
            budget = replace(budget, tokens=min(budget.tokens, CPU_PROBE_TOKENS))
        return budget.cut(indices, None, self._setup.min_batch_size)[-1]

    def _pass(self, size: int) -> MicroBatch:
        return MicroBatch(self._forward, self._first_step(), 0, 0, self._first_samples(size)).loaded()

    def _measure(self, size: int) -> WorkerProfile:
        config, device, rank = self._config, self._forward.device, self._forward.rank
        sample = self._pass(size)
        key = [len(sample.indices), self._setup.spec.threads, self._setup.identity["config"]["data"]]
        forward, frozen, fitting = partial(self._loss, sample), self._frozen, self._setup.fitting_precisions
        if self._job.check:
            trials = compare_precisions(
                self._model, forward, device, config.precision, frozen=frozen, fitting=fitting
            )
            self._events.send(Compared(rank=rank, trials=trials))
        choice = choose_precision(
            self._earlier or self._requested,
            self._model,
            forward,
            device,
            config.precision,
            key,
            self._setup.precision_key,
            frozen=frozen,
            fitting=fitting,
        )
        self._precision = choice.precision
        frozen.place(self._precision.name)
        live, scalars = self._observe(sample)
        layout = None
        if config.train.channels_last == "auto":
            layout = measure_channels_last(self._model, sample.forward, self._precision, key)
        seconds = self._time(sample)
        notes = choice.notes + tf32_notes(self._model, sample.forward, self._precision, key)
        self._events.send(*(replace(note, rank=rank) for note in notes))
        loader_workers = self._loader_workers(sample, seconds)
        if loader_workers and self._lengths_need_loading():
            self._by_tokens, self._budget = False, None
        profile = WorkerProfile(
            plan=self._plan(choice, loader_workers),
            by_tokens=self._by_tokens,
            speed=self._speed(sample, seconds),
            requested=self._requested,
            launch=f"{socket.gethostname()} {self._job.scratch}",
            layout_seconds=layout,
            live_buffers=live,
            scalars=scalars,
            fixed_seconds=self._fixed_seconds(size, seconds)
            if self._workers > 1 and not self._by_tokens
            else 0.0,
            writes_weights=self._writes.undo(),
        )
        frozen.settle(self._precision.name)
        return profile

    def _speed(self, sample: MicroBatch, seconds: float) -> float | None:
        if not self._by_tokens:
            return None
        setup = self._setup
        cost = setup.objective.sample_costs(setup.train_data, sample.indices, False).sum()
        return float(cost / (seconds * setup.spec.slowdown))

    def _lengths_need_loading(self) -> bool:
        """Whether `auto` would load every sample here, which the loaders are there to avoid."""
        source = self._forward.source
        known = source.lengths is not None or source.tokens_per_sample is not None
        return not known and self._config.train.micro_batch_tokens == "auto"

    def _loss(self, sample: MicroBatch) -> torch.Tensor:
        with self._watching():
            return sample.forward()

    def _run(self, sample: MicroBatch) -> list[str]:
        with self._precision.forward(), self._watching():
            output = sample.replay()
        if output.loss.requires_grad:
            with self._precision.backward():
                output.loss.backward()
        self._model.zero_grad()
        return list(output.scalars)

    def _observe(self, sample: MicroBatch) -> tuple[set[str], list[str]]:
        """Which buffers a pass changes, and what it logs."""
        model = self._model
        saved = set(model.state_dict(keep_vars=True))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in saved}
        with preserved(model, self._forward.device):
            scalars = self._run(sample)
            live = running_statistics(model) | {
                name
                for name, now in model.named_buffers()
                if name in buffers
                and now.shape == buffers[name].shape
                and not torch.equal(now, buffers[name])
            }
        return live & saved, scalars

    def _time(self, sample: MicroBatch) -> float:
        device, times = self._forward.device, list[float]()
        with preserved(self._model, device):
            while len(times) < 5 and sum(times) < TIMING_SECONDS:
                start = time.perf_counter()
                self._run(sample)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                times.append(time.perf_counter() - start)
        return min(times)

    def _fixed_seconds(self, size: int, seconds: float) -> float:
        """Where the line through this pass and a much smaller one meets zero samples."""
        few = max(size // 4, self._setup.min_batch_size)
        if few >= size:
            return 0.0
        short = min(self._time(self._pass(few)), seconds)
        return max(0.0, short - few * (seconds - short) / (size - few)) * self._setup.spec.slowdown

    def _loader_workers(self, sample: MicroBatch, seconds: float) -> int:
        source = self._forward.source
        if (given := self._config.data.loader_workers) != "auto":
            return given if source.size is not None else min(given, 1)
        if not source.suits_loaders():
            return 0
        start = time.perf_counter()
        if source.size is None:
            source.fetch(sample.indices + len(sample.indices), 0)  # the first ones are remembered
        else:
            source.fetch(sample.indices, 0)
        fetch_seconds = time.perf_counter() - start
        return choose_loader_workers(source, fetch_seconds, seconds, self._spare_cores())

    def _spare_cores(self) -> int:
        specs = self._job.workers
        busy = sum(spec.threads if spec.device == "cpu" else 1 for spec in specs)
        return max(0, core_budget() - busy) // len(specs)

    def _plan(self, choice: Choice, loader_workers: int) -> WorkerPlan:
        spec = self._setup.spec
        resumed = self._earlier and self._requested == "auto"
        return WorkerPlan(
            rank=self._forward.rank,
            host=socket.gethostname(),
            device=spec.device,
            hardware=self._setup.hardware.name,
            threads=spec.threads,
            precision=choice.precision.name,
            emulated=choice.precision.emulated,
            precision_reason="as chosen before the resume" if resumed else choice.reason,
            pass_seconds=choice.pass_seconds,
            micro_batch_size=self._micro,
            micro_batch_tokens=self._budget.tokens if self._budget else None,
            fast_path=self._setup.objective.optimizations,
            loader_workers=loader_workers,
            spare_cores=self._spare_cores(),
            slowdown=spec.slowdown,
        )


def choose_memory_format(setup: Setup, profiles: Sequence[WorkerProfile]) -> bool:
    """Convert the model to channels_last if that is wanted, and return whether it was."""
    wanted = setup.config.train.channels_last if setup.plan.sharding == "none" else False
    if wanted == "auto":
        wanted = _gains_from_channels_last(profiles, setup.saved["channels_last"] if setup.saved else None)
    if wanted:
        to_channels_last(setup.model)
    return wanted


def _gains_from_channels_last(profiles: Sequence[WorkerProfile], saved_choice: bool | None) -> bool:
    """All workers share one layout, so it must be safe on each, and a gain on the whole."""
    timings = [profile.layout_seconds for profile in profiles if profile.layout_seconds]
    if len(timings) < len(profiles):
        return False
    if saved_choice is not None:
        return saved_choice
    before, after = (sum(1 / timing[layout] for timing in timings) for layout in (0, 1))
    return after > 1.03 * before

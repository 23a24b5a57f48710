"""A dry run on the first batch. It fails early, and measures what `auto` needs to choose."""

import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from mpt.data.prefetch import choose_loader_workers
from mpt.devices.cores import core_budget
from mpt.devices.local import is_out_of_memory
from mpt.distributed.buffers import running_statistics
from mpt.distributed.event_queue import EventQueue
from mpt.engine.micro_batch import MicroBatch
from mpt.engine.micro_batching import halved
from mpt.engine.profile import WorkerProfile
from mpt.errors import InputError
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
from mpt.worker.job import Job

TIMING_SECONDS = 0.15  # to spend on repeats of one measurement


class DryRun:
    def __init__(self, job: Job, setup: Setup, workers: int, events: EventQueue) -> None:
        self._job, self._config, self._setup = job, job.config, setup
        self._forward, self._workers, self._events = setup.forward, workers, events
        self._model = setup.model
        self._requested = setup.spec.precision
        self._earlier = self._earlier_choice()
        self._micro = setup.spec.micro_batch_size
        self._precision: Precision

    def run(self) -> tuple[Precision, WorkerProfile]:
        """Put the frozen weights on the device, and return this worker's precision and what was measured."""
        setup, least = self._setup, self._setup.min_batch_size
        if self._micro is not None and self._micro < least:
            raise InputError(
                f"micro_batch_size is {self._micro}, and a pass needs {least} samples "
                "(train.min_micro_batch_size, which is 2 with BatchNorm)"
            )
        self._prepare_model()
        size = max(least, -(-self._config.train.batch_size // self._workers))
        size = min(size, self._micro or size, setup.train_data.size or size)
        while True:
            try:
                profile = self._measure(size)
                self._frozen.settle(self._precision.name)
                return self._precision, profile
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                size, note = halved(size, least, self._forward.rank, error)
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

    def _prepare_model(self) -> None:
        section = self._config.precision
        keep_fp32(self._model, section.fp32_modules)
        if section.gradient_checkpointing:
            checkpoint_modules(self._model, section.gradient_checkpointing)
        self._frozen = FrozenWeights(self._model, self._forward.device, section.fp32_modules)
        if (named := self._earlier or self._requested) != "auto":
            self._frozen.settle(named)
        self._writes = WeightWrites(self._model)

    def _pass(self, size: int) -> MicroBatch:
        order, saved = self._setup.order, self._setup.saved
        # A stream is read from where it resumes, since it cannot go back.
        step = saved["step"] if saved and order.steps_per_epoch is None else 0
        return MicroBatch(self._forward, step, 0, 0, order.batch(step)[:size]).loaded()

    def _measure(self, size: int) -> WorkerProfile:
        config, device, rank = self._config, self._forward.device, self._forward.rank
        sample = self._pass(size)
        key = [size, self._setup.spec.threads, self._setup.identity["config"]["data"]]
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
        return WorkerProfile(
            plan=self._plan(choice, self._loader_workers(sample, seconds)),
            requested=self._requested,
            launch=f"{socket.gethostname()} {self._job.scratch}",
            layout_seconds=layout,
            live_buffers=live,
            scalars=scalars,
            fixed_seconds=self._fixed_seconds(size, seconds) if self._workers > 1 else 0.0,
            writes_weights=self._writes.undo(),
        )

    def _loss(self, sample: MicroBatch) -> torch.Tensor:
        with self._writes.watching():
            return sample.forward()

    def _run(self, sample: MicroBatch) -> list[str]:
        with self._precision.forward(), self._writes.watching():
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
        specs, source = self._job.workers, self._forward.source
        if (given := self._config.data.loader_workers) != "auto":
            return given if source.size is not None else min(given, 1)
        start = time.perf_counter()
        if source.size is None:
            source.fetch(sample.indices + len(sample.indices), 0)  # the first ones are remembered
        else:
            source.fetch(sample.indices, 0)
        fetch_seconds = time.perf_counter() - start
        busy = sum(spec.threads if spec.device == "cpu" else 1 for spec in specs)
        return choose_loader_workers(
            source, fetch_seconds, seconds, max(0, core_budget() - busy) // len(specs)
        )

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
            loader_workers=loader_workers,
            slowdown=spec.slowdown,
        )


def choose_memory_format(setup: Setup, profiles: Sequence[WorkerProfile]) -> bool:
    """Convert the model to channels_last if that is wanted, and return whether it was."""
    wanted = setup.config.train.channels_last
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

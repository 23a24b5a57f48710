"""A dry run on the first batch. It fails early, and measures what `auto` needs to choose."""

import socket
import time
from dataclasses import dataclass, replace

import torch

from mpt.config import Config
from mpt.data.prefetch import choose_loader_workers
from mpt.devices.cores import core_budget
from mpt.devices.local import DTYPES, is_out_of_memory
from mpt.distributed.buffers import running_statistics
from mpt.errors import InputError
from mpt.precision.choice import Choice, choose_precision, measure_channels_last
from mpt.precision.compare import compare_precisions
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules, fp32_parameters, keep_fp32
from mpt.precision.replay import preserved
from mpt.runs.events import Compared, WorkerPlan
from mpt.training.footprint import check_fit, halved
from mpt.training.mail import Mail
from mpt.training.materials import Materials
from mpt.training.passes import Pass, PassContext
from mpt.worker.job import Job

TIMING_SECONDS = 0.15  # to spend on repeats of one measurement


@dataclass
class TrialResult:
    """What one worker's trial tells the others."""

    plan: WorkerPlan
    requested: str  # precision
    uuid: str | None
    build: str  # of torch
    launch: str  # the same for the workers of one launcher
    layout_seconds: tuple[float, float] | None  # contiguous, channels_last
    live_buffers: set[str]
    writes_weights: bool  # in its forward pass
    scalars: list[str]
    fixed_seconds: float


class Trial:
    def __init__(
        self, job: Job, materials: Materials, forward: PassContext, workers: int, mail: Mail
    ) -> None:
        self._job, self._config, self._materials = job, job.config, materials
        self._forward, self._workers, self._mail = forward, workers, mail
        self._model = forward.model
        self._requested = materials.seat.precision
        self._earlier = self._earlier_choice()
        self._micro = materials.seat.micro_batch_size
        self.precision: Precision

    def run(self) -> TrialResult:
        materials, least = self._materials, self._materials.min_batch_size
        if self._micro is not None and self._micro < least:
            raise InputError(
                f"micro_batch_size is {self._micro}, and a pass needs {least} samples "
                "(train.min_micro_batch_size, which is 2 with BatchNorm)"
            )
        self._initial = {
            n: p.detach().to("cpu", copy=True) for n, p in self._model.named_parameters() if p.requires_grad
        }
        self._place()
        size = max(least, -(-self._config.train.batch_size // self._workers))
        size = min(size, self._micro or size, materials.data.train.size or size)
        while True:
            try:
                return self._measure(size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                size, note = halved(size, least, self._forward.rank, error)
            self._micro = size
            self._model.zero_grad()
            self._mail.send(note)

    def _earlier_choice(self) -> str | None:
        """What `auto` chose before a resume, if this is the same hardware."""
        saved, rank = self._materials.saved, self._forward.rank
        if not saved or rank >= len(saved["workers"]):
            return None
        before = saved["workers"][rank]
        same = (before["hardware"], before["requested"]) == (self._materials.hardware.name, self._requested)
        return str(before["precision"]) if same else None

    def _place(self) -> None:
        section = self._config.precision
        self._cast_frozen(self._earlier or self._requested)
        check_fit(self._job, self._materials, self._forward.rank)
        self._model.to(self._forward.device)
        keep_fp32(self._model, section.fp32_modules)
        if section.gradient_checkpointing:
            checkpoint_modules(self._model, section.gradient_checkpointing)

    def _cast_frozen(self, precision: str) -> None:
        kept = fp32_parameters(self._model, self._config.precision.fp32_modules)
        for name, parameter in self._model.named_parameters():
            if not parameter.requires_grad and parameter.is_floating_point() and parameter.itemsize in (2, 4):
                dtype = torch.float32 if name in kept else DTYPES.get(precision, torch.float32)
                parameter.data = parameter.data.to(dtype)

    def _pass(self, size: int) -> Pass:
        order, saved = self._materials.order, self._materials.saved
        # A stream is read from where it resumes, since it cannot go back.
        step = saved["step"] if saved and order.steps_per_epoch is None else 0
        return Pass(self._forward, step, 0, 0, order.batch(step)[:size]).loaded()

    def _measure(self, size: int) -> TrialResult:
        config, device, rank = self._config, self._forward.device, self._forward.rank
        sample = self._pass(size)
        key = [size, self._materials.seat.threads, self._materials.identity["config"]["data"]]
        if self._job.check:
            trials = compare_precisions(self._model, sample.forward, device, config.precision)
            self._mail.send(Compared(rank=rank, trials=trials))
        choice = choose_precision(
            self._earlier or self._requested,
            self._model,
            sample.forward,
            device,
            config.precision,
            key,
            self._materials.precision_key,
        )
        self.precision = choice.precision
        self._cast_frozen(self.precision.name)
        live, scalars = self._observe(sample)
        layout = None
        if config.train.channels_last == "auto":
            layout = measure_channels_last(self._model, sample.forward, self.precision, key)
        seconds = self._time(sample)
        self._mail.send(*(replace(note, rank=rank) for note in choice.notes))
        return TrialResult(
            plan=self._plan(choice, self._loader_workers(sample, seconds)),
            requested=self._requested,
            uuid=self._materials.hardware.uuid,
            build=str(torch.__version__),
            launch=f"{socket.gethostname()} {self._job.scratch}",
            layout_seconds=layout,
            live_buffers=live,
            scalars=scalars,
            fixed_seconds=self._fixed_seconds(size, seconds) if self._workers > 1 else 0.0,
            writes_weights=self._undo_writes(),
        )

    def _run(self, sample: Pass) -> list[str]:
        with self.precision.forward():
            output = sample.replay()
        if output.loss.requires_grad:
            with self.precision.backward():
                output.loss.backward()
        self._model.zero_grad()
        return list(output.scalars)

    def _observe(self, sample: Pass) -> tuple[set[str], list[str]]:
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

    def _undo_writes(self) -> bool:
        """Put back any weight that the passes wrote to, and say whether there was one."""
        written = False
        for name, parameter in self._model.named_parameters():
            before = self._initial.pop(name, None)
            if before is not None and not torch.equal(parameter.detach().cpu(), before):
                parameter.detach().copy_(before)
                written = True
        return written

    def _time(self, sample: Pass) -> float:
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
        few = max(size // 4, self._materials.min_batch_size)
        if few >= size:
            return 0.0
        short = min(self._time(self._pass(few)), seconds)
        return max(0.0, short - few * (seconds - short) / (size - few)) * self._materials.seat.slowdown

    def _loader_workers(self, sample: Pass, seconds: float) -> int:
        seats, source = self._job.workers, self._forward.source
        if (given := self._config.data.loader_workers) != "auto":
            return given if source.size is not None else min(given, 1)
        start = time.perf_counter()
        if source.size is None:
            source.fetch(sample.indices + len(sample.indices), 0)  # the first ones are remembered
        else:
            source.fetch(sample.indices, 0)
        fetch_seconds = time.perf_counter() - start
        busy = sum(seat.threads if seat.device == "cpu" else 1 for seat in seats)
        return choose_loader_workers(
            source, fetch_seconds, seconds, max(0, core_budget() - busy) // len(seats)
        )

    def _plan(self, choice: Choice, loader_workers: int) -> WorkerPlan:
        seat = self._materials.seat
        resumed = self._earlier and self._requested == "auto"
        return WorkerPlan(
            rank=self._forward.rank,
            host=socket.gethostname(),
            device=seat.device,
            hardware=self._materials.hardware.name,
            threads=seat.threads,
            precision=choice.precision.name,
            emulated=choice.precision.emulated,
            precision_reason="as chosen before the resume" if resumed else choice.reason,
            pass_seconds=choice.pass_seconds,
            micro_batch_size=self._micro,
            loader_workers=loader_workers,
            slowdown=seat.slowdown,
        )


def wants_channels_last(config: Config, results: list[TrialResult], saved_choice: bool | None) -> bool:
    """All workers share one layout, so it must be safe on each, and a gain on the whole."""
    if config.train.channels_last != "auto":
        return config.train.channels_last
    timings = [result.layout_seconds for result in results if result.layout_seconds]
    if len(timings) < len(results):
        return False
    if saved_choice is not None:
        return saved_choice
    before, after = (sum(1 / timing[layout] for timing in timings) for layout in (0, 1))
    return after > 1.03 * before

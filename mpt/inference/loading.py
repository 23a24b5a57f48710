"""Loading a model as training does, and placing it on the devices that can help."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from mpt.checkpoint.weights import read_extra_state, trust, verify_once
from mpt.config import Config, FileSource, Target
from mpt.data.readers import ArrayReader
from mpt.data.record_set import RecordSet
from mpt.data.source import Source
from mpt.devices.errors import OutOfMemory
from mpt.devices.heap import free_large_blocks_at_once
from mpt.devices.kinds import is_host
from mpt.devices.local import DTYPES, device_for, is_out_of_memory, typed_errors
from mpt.engine.weights import load_extra_state
from mpt.errors import InputError
from mpt.inference.inputs import plainer_sources
from mpt.inference.placement import Needs, Placement, Room, place_model, plan_placement
from mpt.inference.pool import LeftOut
from mpt.inference.request import ModelRequest, say
from mpt.launch.workers.torchrun import SMALL_KERNEL_CACHE
from mpt.memory.caps import resident_limit
from mpt.memory.devices import cpu_overhead
from mpt.memory.model_size import held_bytes
from mpt.models.mapped import releasing_files, unmap_read_pages
from mpt.precision.mode import Precision
from mpt.precision.placement import stored_precision
from mpt.runs.folder import RunFolder
from mpt.runs.units import memory
from mpt.tasks.build import build_data, build_model
from mpt.tasks.trained import Trained, load_trained
from mpt.worker.job import WorkerSpec

Result = TypeVar("Result")

DATA_KEY = "--data"
NEIGHBOURING_PAGES = 2**24  # bytes that the kernel maps around a block's own


@dataclass(frozen=True)
class LoadedModel:
    trained: Trained
    precision: Precision  # of the device that takes the model's inputs
    val: Source | None = None  # the data to score
    most_resident: int | None = None  # the bytes that a capped CPU worker may allocate up to

    @property
    def device(self) -> torch.device:
        return self.precision.device

    @contextlib.contextmanager
    def within_memory(self) -> Iterator[None]:
        """Make the model's device the current one, and hold a CPU worker to its cap."""
        try:
            with device_for(self.device).as_current(), resident_limit(self.most_resident):
                yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise OutOfMemory(f"{self.device}: {reason}") from error

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.within_memory(), torch.no_grad(), self.precision.forward():
            yield


def verified(request: ModelRequest) -> ModelRequest:
    """Check a run's weights here, so that the workers which load them need not each do it."""
    if request.run_dir is None:
        return request
    return replace(request, whole=verify_once(RunFolder(request.run_dir), request.checkpoint, request.ema))


def load_model(
    request: ModelRequest,
    workers: Sequence[WorkerSpec],
    data: Target | FileSource | None = None,
    *,
    own: WorkerSpec | None = None,
    scores: bool = False,
) -> LoadedModel:
    """Load one copy of the model, on as many of the workers' devices as it needs.

    `data` is what the model will be run on, and `scores` opens it, or else the validation data, as `val`.
    With `own`, the copy is that worker's among several, which raises `LeftOut` if it has too little room.
    """
    config, specs = request.config, [own] if own else _one_for_each_device(workers)
    gc.collect()  # a copy that was loaded before may still hold its devices' memory
    if config.workdir.is_dir():  # users' code runs there, as it does in training
        os.chdir(config.workdir)
    torch.set_num_threads(max(spec.threads for spec in specs))
    capped = all(is_host(spec.device) and spec.memory_bytes for spec in specs)
    if capped:
        free_large_blocks_at_once()
        os.environ.update(SMALL_KERNEL_CACHE | dict(os.environ))
    # An old card goes last, since it restricts the attention kernels of the whole process.
    for spec in sorted(specs, key=lambda spec: "bf16" not in device_for(spec.device).native_halves()):
        device_for(spec.device).activate(config.precision.tf32)
        if spec.memory_bytes:
            device_for(spec.device).limit_memory(spec.memory_bytes)

    trained, val = _on_host(request, data, capped)
    model = trained.model
    with contextlib.ExitStack() as stack:
        if capped:
            stack.enter_context(releasing_files(model.parameters()))
        if scores and request.run_dir is not None:  # first, since DPO's reference model may need the device
            val = _open(trained, data, torch.device(specs[0].device))
        if request.validated_on_half_weights:
            stack.enter_context(all_frozen(model))
        needs = Needs.of(config, model, trained.task)
        sharers = sum(spec.device == own.device for spec in workers) if own else 1
        placement = _plan(needs, [_room(request, model, spec, sharers) for spec in specs], own is not None)
        main = placement.main
        if said := placement.describe():
            say(f"info: {said}")
        with typed_errors(main.precision.device):
            place_model(model, placement, config.precision.fp32_modules)
    for spec in specs:
        device_for(spec.device).release_memory()
    cap = next(spec.memory_bytes for spec in specs if torch.device(spec.device) == main.precision.device)
    if not (cap and main.is_host):
        return LoadedModel(trained, main.precision, val)
    # The pages of a streamed block's file are resident while it runs, and no allocation shows them.
    unseen = (needs.file_bytes + NEIGHBOURING_PAGES) * bool(placement.streamed)
    return LoadedModel(trained, main.precision, val, cap - unseen)


def _one_for_each_device(workers: Sequence[WorkerSpec]) -> list[WorkerSpec]:
    """Return each device's roomiest worker, with the threads of all its workers. The CPU comes last."""
    specs = []
    for device in sorted(dict.fromkeys(spec.device for spec in workers), key=is_host):
        alike = [spec for spec in workers if spec.device == device]
        roomiest = max(alike, key=lambda spec: spec.memory_bytes or float("inf"))
        specs.append(roomiest.model_copy(update={"threads": sum(spec.threads for spec in alike)}))
    return specs


def _on_host(
    request: ModelRequest, data: Target | FileSource | None, capped: bool
) -> tuple[Trained, Source | None]:
    """Return the model with its files only mapped, and for a config the validation data that it opens."""
    config = request.config
    as_stored = config.model.hf is not None and "dtype" not in config.model.args
    if request.run_dir is not None:
        trust(request.whole)
        which = request.checkpoint, request.ema
        trained = load_trained(request.run_dir, *which, data, config, as_stored, releases_files=capped)
        load_extra_state(trained.model, read_extra_state(RunFolder(request.run_dir), request.checkpoint))
        return trained, None
    if data is not None:
        settings = config.data.model_copy(update={"val": data, "val_fraction": 0})
        config = config.model_copy(update={"data": settings})
    opened = build_data(config)
    model = build_model(config, opened, as_stored).module.eval()
    opened.task.notes[:] = opened.notes  # those on the reading of the files too
    return Trained(config, model, opened.task, lambda: model), opened.val


def _open(trained: Trained, data: FileSource | Target | None, device: torch.device) -> Source | None:
    try:
        return trained.open(data, DATA_KEY if data else "data.val", device)
    except InputError as error:
        if data is not None or trained.config.data.val is not None:
            raise
        raise InputError(
            f"{error}\nThis run's validation data is a part of its training data. "
            "--data PATH names other data."
        ) from None


def _room(request: ModelRequest, model: nn.Module, spec: WorkerSpec, sharers: int) -> Room:
    device, name = device_for(spec.device), str(spec.precision)
    if name == "auto":
        wanted = request.validated_in(spec.device) if request.run_dir else [stored_precision(model) or "fp32"]
        name = next((each for each in wanted if device.is_native(DTYPES[each])), "fp32")
    precision = Precision(name, spec.device, request.config.precision.fp32_ops)
    device.release_memory()
    if not device.is_host:
        free = device.free_memory(sharers)
        return Room(precision, min(spec.memory_bytes or free, free) - device.used_memory()[0])
    unmap_read_pages(model.parameters())
    overhead = cpu_overhead(device.used_memory()[0] - held_bytes(model))
    return Room(
        precision, (spec.memory_bytes or device.free_memory(sharers)) - overhead, bool(spec.memory_bytes)
    )


def _plan(needs: Needs, rooms: Sequence[Room], may_be_left_out: bool) -> Placement:
    """Return a placement on the GPUs, or on the CPU if no GPU has room even to stream."""
    if may_be_left_out:
        placement = plan_placement(needs, rooms)
        if not placement.fits or (placement.streamed and not placement.main.is_host):
            raise LeftOut("it has no room for a copy of the model")
        return placement
    able = [room for room in rooms if needs.least_bytes(room) <= room.free_bytes]
    able = able or [room for room in rooms if room.is_host and not room.is_capped_cpu]
    if not able:
        room = max(rooms, key=lambda room: room.free_bytes)
        raise InputError(
            f"The model does not fit on {room.precision.device}, even with its blocks streamed. That takes "
            f"{memory(needs.least_bytes(room) - room.free_bytes)} more. Raise the worker's `memory`, or name "
            "another device, as in 'distributed.workers=[{device: cpu}]'."
        )
    cards = [room for room in rooms if not room.is_host]
    return plan_placement(needs, cards if any(room in able for room in cards) else able)


@contextlib.contextmanager
def all_frozen(model: nn.Module) -> Iterator[None]:
    """Let every weight count as frozen for a while."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    yield
    for weight in trainable:
        weight.requires_grad = True


def in_parts(run: Callable[[Any], list[Result]], inputs: Any) -> list[Result]:
    """`run` on all the inputs at once, or on halves of them where memory runs out."""
    try:
        return run(inputs)
    except Exception as error:
        if len(inputs) == 1 or not is_out_of_memory(error):
            raise
    gc.collect()  # the error's traceback, which holds the pass's activations, may be in a cycle
    half = len(inputs) // 2
    return in_parts(run, inputs[:half]) + in_parts(run, inputs[half:])


def readable(source: FileSource, config: Config, key: str, answers: bool) -> FileSource:
    """`source`, but without the settings taken from the run's own files where they do not fit these."""
    candidates, opened = plainer_sources(source, config), []
    for candidate in candidates:
        with contextlib.suppress(InputError):
            records = RecordSet.find(candidate, key, answers=answers, reading=config.data.reading)
            opened.append(candidate)
            if isinstance(records.reader, ArrayReader) or records.kind:
                return candidate
    return opened[0] if opened else candidates[-1]

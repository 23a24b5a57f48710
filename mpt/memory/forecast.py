"""What `mpt plan` does: plan a config in this process, with no worker, GPU or weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from mpt.config import Config, FileSource
from mpt.config.data import listed_sources
from mpt.data.pretrained import Pretrained, find_pretrained
from mpt.data.records.labels import LabelIndex
from mpt.devices.discovery import discover
from mpt.devices.kinds import is_host, is_wsl
from mpt.devices.local import device_for
from mpt.devices.support import gpu_native_precisions
from mpt.errors import InputError
from mpt.launch.placement import choose_devices, place_workers
from mpt.memory import devices as sizes
from mpt.memory.job import PlanningJob
from mpt.memory.model_size import held_bytes
from mpt.memory.planner.decision import Decision
from mpt.memory.planner.inputs import PCIE_3_X4, PlannedDevice
from mpt.memory.samples import batches_of, lengths_of, longest_batches, smallest_pass, token_lengths
from mpt.models.meta import build_on_meta
from mpt.models.quantize import with_quantization
from mpt.models.spec import ModelSpec
from mpt.tasks.build import build_data
from mpt.tasks.table import likeliest_task
from mpt.tasks.task import DEFAULT_LENGTH


@dataclass(frozen=True)
class Forecast:
    decision: Decision
    devices: list[PlannedDevice]
    parameters: int
    trainable_parameters: int


@dataclass(frozen=True)
class _Sketch:
    job: PlanningJob
    batches: dict[int, Any]
    caveats: list[str]


def forecast(
    config: Config,
    gpus: Sequence[int] = (),
    host_bytes: int | None = None,
    link_speed: float = PCIE_3_X4,
    say: Callable[[str], None] = lambda _: None,
) -> Forecast:
    """Plan for GPUs of these sizes, as `workers: auto` would use them, or else for the config's workers.

    `say` is told of each phase as it begins.
    """
    with contextlib.chdir(config.workdir):
        say("Reading the data, and building the model without its weights")
        pretrained = find_pretrained(config)
        sketch = (
            _from_lengths(config, pretrained)
            if pretrained and _lacks_tokens(config, pretrained)
            else _from_data(config)
        )
        config = with_quantization(config, sketch.job.model)
        host_bytes = host_bytes or sizes.free_host_memory()
        built = _built_bytes(config, sketch.job.model)
        devices = _described(config, gpus, host_bytes) if gpus else _configured(config, host_bytes, built)
        devices = [_on_slot(device, link_speed) for device in devices]
        decision = dataclasses.replace(sketch.job, config=config).plan(
            devices, link_speed, sketch.batches, say
        )
    parameters = list(sketch.job.model.parameters())
    return Forecast(
        dataclasses.replace(decision, caveats=[*sketch.caveats, *decision.caveats]),
        devices,
        sum(each.numel() for each in parameters),
        sum(each.numel() for each in parameters if each.requires_grad),
    )


def _on_slot(device: PlannedDevice, link_speed: float) -> PlannedDevice:
    """Give a card the link's speed to its host, unless the link is slower than a slot, as a network is."""
    upload = max(link_speed, device.speeds.upload)
    return dataclasses.replace(device, speeds=dataclasses.replace(device.speeds, upload=upload))


def _built_bytes(config: Config, model: nn.Module) -> int:
    """Return the least that a CPU worker will hold of the model. Files that it converts come on top."""
    if config.model.hf is None:
        return held_bytes(model)
    return sum(each.nbytes for each in model.parameters() if each.requires_grad and config.model.init_from)


def _from_data(config: Config) -> _Sketch:
    data = build_data(config)
    sources = [data.train] if data.val is None else [data.train, data.val]
    model = build_on_meta(config, data.task.model_spec(sources), data.pretrained)
    batches = longest_batches(data.train, smallest_pass(config, model), data.task.batch_size)
    job = PlanningJob(config, model, data.task, token_lengths(config, data.train), source=data.train)
    return _Sketch(job, batches, [])


def _lacks_tokens(config: Config, pretrained: Pretrained) -> bool:
    """Return whether this is text that there is no tokenizer for."""
    if not isinstance(listed_sources(config.data.train)[0], FileSource) or not hasattr(
        pretrained.config.get_text_config(), "vocab_size"
    ):
        return False
    try:
        return pretrained.tokenizer is None
    except InputError:
        return True


def _from_lengths(config: Config, pretrained: Pretrained) -> _Sketch:
    """Sketch the job with samples of `max_length` tokens that all count."""
    labels = LabelIndex(config, pretrained.class_names)
    task = likeliest_task(config.model, pretrained)(config, pretrained, labels)
    positions = getattr(pretrained.config.get_text_config(), "max_position_embeddings", None)
    length = config.data.max_length or min(DEFAULT_LENGTH, positions or DEFAULT_LENGTH)
    model = build_on_meta(config, ModelSpec(task.name, task.head, task.head_args(None)), pretrained)

    def batch(count: int) -> dict[str, Any]:
        return task.stand_in_batch(torch.ones(count, length, dtype=torch.int64), pretrained.config.num_labels)

    batches = batches_of(batch, smallest_pass(config, model), task.batch_size)
    caveat = (
        f"The model has no tokenizer, so the data was not read, and samples count as {length:,} tokens long."
    )
    return _Sketch(PlanningJob(config, model, task, lengths_of(config, length, length)), batches, [caveat])


def _described(config: Config, gpus: Sequence[int], host_bytes: int) -> list[PlannedDevice]:
    section = config.distributed.model_copy(update={"workers": "auto"})
    config = config.model_copy(update={"distributed": section})
    specs = place_workers(config, devices=[f"cuda:{index}" for index in range(len(gpus))])
    return [
        sizes.planned_device(
            config,
            spec,
            name=spec.device,
            free_bytes=size,
            overhead_bytes=sizes.CUDA_CONTEXT_BYTES + sizes.CUDA_WORKSPACE_BYTES,
            native_half=True,
            speeds=sizes.assumed_speeds(on_host=False),
            host_bytes=host_bytes,
        )
        for spec, size in zip(specs, gpus, strict=True)
    ]


def _configured(config: Config, host_bytes: int, built_bytes: int) -> list[PlannedDevice]:
    """Describe the config's workers. A GPU whose `memory` is given need not be here."""
    workers = config.distributed.workers
    sized = isinstance(workers, list) and all(each.memory or is_host(each.device) for each in workers)
    names = (
        [each.device for each in workers]
        if isinstance(workers, list) and sized
        else choose_devices(config)[0]
    )
    inventory = None if all(map(is_host, names)) else discover()
    present = {gpu.device: gpu for gpu in inventory.gpus} if inventory else {}
    devices = []
    for rank, spec in enumerate(place_workers(config, devices=names)):
        sharers, on_host = names.count(spec.device), is_host(spec.device)
        if on_host:
            free, half = host_bytes, bool(device_for(spec.device).native_halves())
            overhead = sizes.cpu_overhead(psutil.Process().memory_info().rss)
        else:
            gpu = present.get(spec.device)
            free = gpu.memory_bytes - sharers * sizes.CUDA_CONTEXT_BYTES if gpu else 0
            half = gpu is None or bool(gpu_native_precisions(gpu.compute_capability))
            overhead = sizes.CUDA_WORKSPACE_BYTES
        devices.append(
            sizes.planned_device(
                config,
                spec,
                name=spec.device if sharers == 1 else f"rank {rank}",
                free_bytes=free // sharers,
                overhead_bytes=overhead,
                native_half=half,
                speeds=sizes.assumed_speeds(on_host, spec.threads if on_host else None),
                fragments=not on_host and is_wsl(),
                maps_files=config.model.hf is not None,
                host_bytes=host_bytes,
                built_bytes=built_bytes,
                cpu_neighbours=sharers,
            )
        )
    return devices

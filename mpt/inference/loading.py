"""One worker's copy of the model, on its device and in its precision."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from mpt.config import Config, FileSource, Target
from mpt.config.globs import select
from mpt.data.readers import ArrayReader
from mpt.data.record_set import RecordSet
from mpt.data.source import Source
from mpt.devices.local import device_for, is_out_of_memory, typed_errors
from mpt.errors import InputError
from mpt.inference.inputs import plainer_sources
from mpt.inference.request import ModelRequest
from mpt.precision.mode import Precision
from mpt.precision.modules import fp32_parameters, keep_fp32
from mpt.tasks.build import build_data, build_model
from mpt.tasks.trained import Trained, load_trained
from mpt.worker.job import WorkerSpec

Result = TypeVar("Result")


@dataclass(frozen=True)
class LoadedModel:
    trained: Trained
    precision: Precision
    val: Source | None = None  # of a config, whose data is opened to build its model

    @property
    def device(self) -> torch.device:
        return self.precision.device

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), self.precision.forward():
            yield


def load_model(
    request: ModelRequest, spec: WorkerSpec, data: Target | FileSource | None = None
) -> LoadedModel:
    """`data` is what the model will be run on, which some runs of release 0.1 need for its sizes."""
    config, device = request.config, torch.device(spec.device)
    if config.workdir.is_dir():  # users' code runs there, as it does in training
        os.chdir(config.workdir)
    torch.set_num_threads(spec.threads)
    device_for(device).activate(config.precision.tf32)
    val = None
    if request.run_dir is None:
        trained, val = _untrained(config, data)
    else:
        trained = load_trained(request.run_dir, request.checkpoint, request.ema, data, config)
    precision = Precision(spec.precision, device, config.precision.fp32_ops)
    if spec.precision != "fp32":
        _cast_frozen(trained.model, config, precision.dtype)
    with typed_errors(device):
        trained.model.to(device)
    return LoadedModel(trained, precision, val)


def _untrained(config: Config, val: Target | FileSource | None) -> tuple[Trained, Source | None]:
    if val is not None:
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"val": val, "val_fraction": 0})}
        )
    data = build_data(config)
    model = build_model(config, data).module.eval()
    data.task.notes[:] = data.notes  # those on the reading of the files too
    return Trained(config, model, data.task, lambda: model), data.val


def _cast_frozen(model: nn.Module, config: Config, dtype: torch.dtype) -> None:
    """Hold the frozen weights in half, as a worker does that trains in half."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = set(select(config.model.freeze, parameters, "model.freeze"))
    kept = fp32_parameters(model, config.precision.fp32_modules)
    for name, parameter in parameters.items():
        if (
            (name in frozen or not parameter.requires_grad)
            and parameter.dtype == torch.float32
            and name not in kept
        ):
            parameter.data = parameter.data.to(dtype)
    keep_fp32(model, config.precision.fp32_modules)


def in_parts(run: Callable[[Any], list[Result]], inputs: Any) -> list[Result]:
    """`run` on all the inputs at once, or on halves of them where memory runs out."""
    try:
        return run(inputs)
    except Exception as error:
        if len(inputs) == 1 or not is_out_of_memory(error):
            raise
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

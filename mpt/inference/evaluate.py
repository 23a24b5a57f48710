"""`mpt eval`: a model's validation metrics, on its own validation data or on other data."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpt.checkpoint import store
from mpt.checkpoint.manifest import Damaged
from mpt.config import Config, FileSource, Target
from mpt.config.data import listed_sources
from mpt.data.batches import to_device
from mpt.data.mixing import Concatenation
from mpt.data.progress import ProgressBar
from mpt.data.source import Source, Subset
from mpt.devices.errors import OutOfMemory
from mpt.devices.local import device_for
from mpt.engine.micro_batch import seed_generators
from mpt.errors import InputError
from mpt.inference.inputs import explaining_keys
from mpt.inference.loading import DATA_KEY, all_frozen, in_parts, load_model, readable, verified
from mpt.inference.pool import InferencePool
from mpt.inference.request import ModelRequest, say, say_notes
from mpt.launch.run_folder.source_files import changed_data_files
from mpt.precision.modules import checkpoint_modules
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config
from mpt.runs.units import plural
from mpt.tasks.task import Task
from mpt.training.evaluation import VALIDATION, Batch, MetricSums, cut_batches, metrics_by_part, passes_of
from mpt.worker.job import WorkerSpec


def evaluate_model(
    request: ModelRequest, data: FileSource | Target | None, workers: list[WorkerSpec]
) -> dict[str, float]:
    """The `val_*` metrics, the `val_ema_*` ones of a run that keeps an average, and `samples`."""
    with request.pinned() as pinned:
        return _evaluate(pinned, data, workers)


def _evaluate(
    request: ModelRequest, data: FileSource | Target | None, workers: list[WorkerSpec]
) -> dict[str, float]:
    data = readable(data, request.config, DATA_KEY, answers=True) if isinstance(data, FileSource) else data
    with explaining_keys(DATA_KEY) if data else contextlib.nullcontext():
        metrics, samples, notes = _score(request, data, workers)
    say_notes(notes)
    if data is None and request.config.data.val is None:
        say(f"These are the scores of the {plural(samples, 'sample')} that data.val_fraction holds out.")
    if request.config.ema and request.run_dir is not None:
        averaged = _score(dataclasses.replace(request, ema=True), data, workers)[0]
        metrics |= {f"val_ema_{name.removeprefix('val_')}": value for name, value in averaged.items()}
    return metrics | {"samples": samples}


def _score(
    request: ModelRequest, data: FileSource | Target | None, workers: list[WorkerSpec]
) -> tuple[dict[str, float], int, list[Note]]:
    settings = request.config.data
    own_code = any(
        isinstance(each, Target) for each in listed_sources(data or settings.val or settings.train)
    )
    load = functools.partial(Scorer, verified(request), data, workers)
    samples = 0
    with InferencePool(load, workers, first_alone=own_code) as pool:
        batches, notes = pool.call(Scorer.plan, None)
        bar = ProgressBar("Evaluating", len(batches))
        parts = [MetricSums() for _ in {batch.part for batch in batches}]
        for part, sums, count in pool.map(Scorer.score, batches):
            parts[part].merge(sums)
            samples += count
            bar.advance(1)
        bar.finish()
        return pool.call(Scorer.metrics, parts), samples, notes


class Scorer:
    """One worker's part. It cuts the data into the batches of the run's own validation."""

    def __init__(
        self,
        request: ModelRequest,
        data: FileSource | Target | None,
        workers: list[WorkerSpec],
        own: WorkerSpec | None,
    ) -> None:
        self._batch_size, self._most_tokens = request.batch_size(workers), request.batch_tokens()
        self._ranks, self._seed = request.ranks(workers), request.config.seed
        self._loaded = load_model(request, workers, data, own=own, scores=True)
        trained = self._loaded.trained
        self._model, self._objective, self._notes = trained.model, trained.objective, trained.task.notes
        assert self._loaded.val is not None
        self._source = self._loaded.val
        if data is None:
            self._notes += _changed_data_notes(request, self._source)
        self._prepare(trained.task)

    def _prepare(self, task: Task) -> None:
        """Have the task check its fast path. That takes a backward pass, for which no room is planned."""
        with all_frozen(self._model):
            with contextlib.suppress(OutOfMemory), self._loaded.within_memory():
                task.prepare(self._model)
                return
            device_for(self._loaded.device).recover_memory()
            checkpoint_modules(self._model, True)
            with self._loaded.within_memory():
                task.prepare(self._model)

    def plan(self, _: None) -> tuple[list[Batch], list[Note]]:
        return cut_batches(self._source, self._batch_size, self._ranks, self._most_tokens), self._notes

    def score(self, batch: Batch) -> tuple[int, MetricSums, int]:
        """Return the batch's part, its sums and its number of samples."""
        total, samples = MetricSums(), 0
        for sums, count in self._parts(batch):
            total.merge(sums)
            samples += count
        return batch.part, total.cpu(), samples

    def metrics(self, parts: list[MetricSums]) -> dict[str, float]:
        return metrics_by_part(self._source, parts, self._metrics)

    def _metrics(self, sums: MetricSums) -> dict[str, float]:
        if sums.features:
            with self._loaded.running():
                sums.add_batch_losses(self._objective, self._model, self._loaded.device, self._seed)
        return sums.metrics(self._objective)

    def _parts(self, batch: Batch) -> Iterator[tuple[MetricSums, int]]:
        if batch.indices is None:
            for number, samples, indices in passes_of(batch, self._source, self._batch_size, self._ranks):
                yield self._sums(batch.rank, number, samples, indices)
            return

        def score(indices: Any) -> list[tuple[MetricSums, int]]:
            return [self._sums(batch.rank, batch.number, self._source.fetch(indices, 0), indices)]

        yield from in_parts(score, batch.indices)

    def _sums(self, rank: int, number: int, samples: Any, indices: np.ndarray) -> tuple[MetricSums, int]:
        device, sums, count = self._loaded.device, MetricSums(), len(indices)
        seed_generators(device, self._seed, VALIDATION, rank, number)
        with self._loaded.running():
            sums.add(
                self._objective.evaluate(self._model, to_device(samples, device), count), indices, device
            )
        return sums, count


def _changed_data_notes(request: ModelRequest, source: Source) -> list[Note]:
    """Warn if `source` is no longer the validation data that the newest checkpoint has a mark of.

    Raises if an override may have brought training samples into it.
    """
    if request.run_dir is None:
        return []
    run, settings, marks = RunFolder(request.run_dir), request.config.data, {}
    with contextlib.suppress(IndexError, KeyError, Damaged):
        marks = store.read_state(store.listed(run.checkpoints)[-1])["identity"]["data"]
    saved = load_saved_config(run)
    if settings == saved.data:
        is_same = not marks.get("val_content") or (
            marks["val_content"] == source.digest() and _has_same_indices(source, marks)
        )
    elif settings.val is not None:
        return []
    elif _keeps_split(request.config, saved, source, marks):
        # An override changes the samples' digest, so only the files can tell whether the data has changed.
        is_same = not changed_data_files(run, saved)
    else:
        keys = ", ".join(f"data.{key}" for key, value in settings if value != getattr(saved.data, key))
        raise InputError(
            f"With another {keys}, data.val_fraction may hold out samples that the model was trained on. "
            "Leave the override out, or name the data to score with --data PATH."
        )
    if is_same:
        return []
    message = "data.val has changed since the run, so these figures do not compare with its report's."
    if settings.val is None:
        message = (
            "data.train has changed since the run, so data.val_fraction may hold out samples that the "
            "model was trained on, and these figures may be too good. Score other data with --data PATH."
        )
    return [Note(severity="warning", code="data-changed", message=message)]


def _keeps_split(config: Config, saved: Config, source: Source, marks: dict[str, Any]) -> bool:
    """Whether `val_fraction` is sure to hold out the run's own samples under the overrides in `config`."""
    if not marks or saved.data.val is not None or not isinstance(source, Subset):
        return False
    # A window of packed text keeps its index when its length changes, but not its text. A list may hide one.
    may_be_packed = source.tokens_per_sample is not None or len(listed_sources(saved.data.train)) > 1
    if isinstance(source.whole, Concatenation):
        may_be_packed = source.whole.has_windows
    is_cut_anew = config.data.max_length != saved.data.max_length and source.digest() != marks["val_content"]
    return not (may_be_packed and is_cut_anew) and _has_same_indices(source, marks)


def _has_same_indices(source: Source, marks: dict[str, Any]) -> bool:
    """Whether `source` has as many samples as the run validated on, from the same places of any split."""
    if source.size != marks["val_samples"] or not isinstance(source, Subset):
        return source.size == marks["val_samples"]
    held_out = source.indices_checksum()
    is_as_large = source.whole.size == marks["train_samples"] + marks["val_samples"]
    return is_as_large and marks.get("held_out", held_out) == held_out

"""`mpt eval`: a model's validation metrics, on its own validation data or on other data."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpt.checkpoint import store
from mpt.checkpoint.manifest import Damaged
from mpt.config import FileSource, Target
from mpt.data.batches import to_device
from mpt.data.progress import ProgressBar
from mpt.data.source import Source
from mpt.engine.micro_batch import seed_generators
from mpt.errors import InputError
from mpt.inference.inputs import explaining_keys
from mpt.inference.loading import in_parts, load_model, readable
from mpt.inference.pool import InferencePool
from mpt.inference.request import ModelRequest, say, say_notes
from mpt.runs.events import Note
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config
from mpt.runs.units import plural
from mpt.training.evaluation import VALIDATION, MetricSums
from mpt.worker.job import WorkerSpec

KEY = "--data"


class Batch(NamedTuple):
    """Named as in training's validation, whose random draws follow from the rank and the number."""

    rank: int
    number: int
    indices: np.ndarray | None  # None: all of this rank's part of a stream


def evaluate_model(
    request: ModelRequest, data: FileSource | Target | None, workers: list[WorkerSpec]
) -> dict[str, float]:
    """The `val_*` metrics, the `val_ema_*` ones of a run that keeps an average, and `samples`."""
    with request.pinned() as pinned:
        return _evaluate(pinned, data, workers)


def _evaluate(
    request: ModelRequest, data: FileSource | Target | None, workers: list[WorkerSpec]
) -> dict[str, float]:
    data = readable(data, request.config, KEY, answers=True) if isinstance(data, FileSource) else data
    with explaining_keys(KEY) if data else contextlib.nullcontext():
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
    own_code = isinstance(data or settings.val or settings.train, Target)
    load = functools.partial(Scorer, request, data, workers)
    total, samples = MetricSums(), 0
    with InferencePool(load, workers, first_alone=own_code) as pool:
        batches, notes = pool.call(Scorer.plan, None)
        bar = ProgressBar("Evaluating", len(batches))
        for sums, count in pool.map(Scorer.score, batches):
            total.merge(sums)
            samples += count
            bar.advance(1)
        bar.finish()
        return pool.call(Scorer.metrics, total), samples, notes


class Scorer:
    """One worker's part. It cuts the data into the batches of the run's own validation."""

    def __init__(
        self,
        request: ModelRequest,
        data: FileSource | Target | None,
        workers: list[WorkerSpec],
        spec: WorkerSpec,
    ) -> None:
        self._batch_size, self._most_tokens = request.batch_size(workers), request.batch_tokens()
        self._ranks, self._seed = request.ranks(workers), request.config.seed
        self._loaded = load_model(request, spec, data)
        trained = self._loaded.trained
        self._model, self._objective, self._notes = trained.model, trained.objective, trained.task.notes
        self._source = self._loaded.val or self._open(data)
        if data is None:
            self._notes += _changed_data_notes(request, self._source)
        trained.task.prepare(self._model)

    def plan(self, _: None) -> tuple[list[Batch], list[Note]]:
        if self._source.size is None:
            return [Batch(rank, 0, None) for rank in range(self._ranks)], self._notes
        order = _Indices(self._source)
        batches = [
            Batch(rank, number, indices)
            for rank in range(self._ranks)
            for number, (indices, _) in enumerate(
                order.one_pass(self._batch_size, rank, self._ranks, self._most_tokens)
            )
        ]
        # The longest come first, so that no worker is left alone with one at the end.
        return sorted(batches, key=lambda batch: batch.number), self._notes

    def score(self, batch: Batch) -> tuple[MetricSums, int]:
        total, samples = MetricSums(), 0
        for sums, count in self._parts(batch):
            total.merge(sums)
            samples += count
        return total.cpu(), samples

    def metrics(self, total: MetricSums) -> dict[str, float]:
        if total.features:
            with self._loaded.running():
                total.add_batch_losses(self._objective, self._model, self._loaded.device, self._seed)
        return total.metrics(self._objective)

    def _open(self, data: FileSource | Target | None) -> Source:
        trained = self._loaded.trained
        try:
            source = trained.open(data, KEY if data else "data.val")
        except InputError as error:
            if data is not None or trained.config.data.val is not None:
                raise
            raise InputError(
                f"{error}\nThis run's validation data is a part of its training data. "
                "--data PATH names other data."
            ) from None
        assert source is not None
        return source

    def _parts(self, batch: Batch) -> Iterator[tuple[MetricSums, int]]:
        if batch.indices is None:
            places = self._source.places_in_pass(self._batch_size, batch.rank, self._ranks)
            for number, (samples, count) in enumerate(
                self._source.one_pass(self._batch_size, batch.rank, self._ranks)
            ):
                yield self._sums(batch.rank, number, samples, np.fromiter(places, np.int64, count))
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
    """Warn if `source` is no longer the validation data that the newest checkpoint has a mark of."""
    if request.run_dir is None:
        return []
    run, settings, marks = RunFolder(request.run_dir), request.config.data, {}
    with contextlib.suppress(IndexError, KeyError, Damaged):
        marks = store.read_state(store.listed(run.checkpoints)[-1])["identity"]["data"]
    if not marks.get("val_content") or settings != load_saved_config(run).data:  # or it is overridden
        return []
    if (marks["val_samples"], marks["val_content"]) == (source.size, source.digest()):
        return []
    message = "data.val has changed since the run, so these figures do not compare with its report's."
    if settings.val is None:
        message = (
            "data.train has changed since the run, so data.val_fraction may hold out samples that the "
            "model was trained on, and these figures may be too good. Score other data with --data PATH."
        )
    return [Note(severity="warning", code="data-changed", message=message)]


class _Indices(Source):
    """Cuts a pass as `whole` does, but gives each batch's indices in place of its samples."""

    def __init__(self, whole: Source) -> None:
        self.size, self.lengths, self.tokens_per_sample = whole.size, whole.lengths, whole.tokens_per_sample

    def fetch(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        return indices

    def digest(self) -> None:
        return None

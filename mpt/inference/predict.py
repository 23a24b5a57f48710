"""`mpt predict`: one row for each record, in the records' order."""

import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpt.config import FileSource, Target
from mpt.data.batches import leaves, to_device
from mpt.data.progress import ProgressBar
from mpt.data.readers import ArrayReader, Record, find_reader
from mpt.data.readers.base import PREDICTION_KEY as KEY
from mpt.data.record_set import RecordSet, errors_at
from mpt.data.records.fields import folded
from mpt.data.records.kinds import BadRecord, require_encodable
from mpt.engine.micro_batch import seed_generators
from mpt.errors import InputError
from mpt.inference.inputs import explaining_keys
from mpt.inference.loading import in_parts, load_model, readable, verified
from mpt.inference.pool import InferencePool
from mpt.inference.request import ModelRequest, say, say_notes
from mpt.inference.writers import Row
from mpt.models.spec import ModelSpec
from mpt.runs.folder import RunFolder
from mpt.runs.units import listed
from mpt.tasks.prediction import REMARK, Prediction, Sampling
from mpt.tasks.table import TASKS
from mpt.worker.job import WorkerSpec

BATCHES_SORTED = 32  # records are ordered by length within this many batches, so that they need less padding


@dataclass(frozen=True)
class PredictJob:
    model: ModelRequest
    source: FileSource | Target
    sampling: Sampling
    seed: int

    def input_field(self) -> str | None:
        spec = self.model.run_dir and ModelSpec.read(RunFolder(self.model.run_dir))
        return TASKS[spec.task].input_field if spec and spec.task in TASKS else None

    def files(self) -> list[Path]:
        if isinstance(self.source, Target):
            return []
        with explaining_keys(KEY, self.input_field()):
            return find_reader(
                readable(self.source, self.model.config, KEY, answers=False),
                KEY,
                self.model.config.data.reading,
            )[1]


def predict_rows(job: PredictJob, workers: list[WorkerSpec]) -> Generator[Row, None, None]:
    """The rows as they become known. What was cut or renamed is said on standard error at the end."""
    with explaining_keys(KEY, job.input_field()), job.model.pinned() as model:
        yield from _predicted_rows(replace(job, model=verified(model)), workers)


def _predicted_rows(job: PredictJob, workers: list[WorkerSpec]) -> Iterator[Row]:
    batch_size = job.model.batch_size(workers)
    if isinstance(job.source, FileSource):
        job = replace(job, source=readable(job.source, job.model.config, KEY, answers=False))
    own_code = isinstance(job.source, Target)
    remarks: collections.Counter[str] = collections.Counter()
    firsts: dict[str, str] = {}
    with InferencePool(functools.partial(Predictor, job, workers), workers, first_alone=own_code) as pool:
        if isinstance(job.source, Target):
            total = pool.call(Predictor.size, None)
            answered = _samples(pool, total, batch_size)
        else:
            reader, files = find_reader(job.source, KEY, job.model.config.data.reading)
            # Reading is quick beside the model, and a broken line is better found now than in an hour.
            if not (total := sum(1 for _ in reader.records(files))):
                raise InputError(f"{job.source.origin} holds no records.")
            read = f"Read {reader.describe(files)}."
            say(
                " ".join([f"info: {read}", *pool.call(Predictor.fields_used, None), *reader.remarks.values()])
            )
            say_notes(reader.notes)
            answered = _records(pool, reader.records(files), batch_size)
        # Its answer also shows that a model has loaded, so that the bar's estimate leaves the loading out.
        if not pool.call(Predictor.generates, None) and job.sampling != Sampling():
            say("info: this model writes no text, so --max-new-tokens and --temperature do nothing.")
        bar = ProgressBar("Predicting", total)
        for index, (record, prediction) in enumerate(answered):
            row, said = _row(index, record, prediction)
            remarks.update(said)
            firsts = dict.fromkeys(said, record.place) | firsts
            bar.advance(1)
            yield row
        bar.finish()
    for remark, count in remarks.items():
        say(f"info: {count:,} of {total:,} records {remark}. The first is {firsts[remark]}.")


class Predictor:
    """One worker's part: the model, and the means to read the input as the model's task takes it."""

    def __init__(self, job: PredictJob, workers: list[WorkerSpec], own: WorkerSpec | None) -> None:
        self._job = job
        self._loaded = load_model(job.model, workers, job.source, own=own)
        trained = self._loaded.trained
        self._model, self._task = trained.model, trained.task
        self._used: list[str] = []
        if isinstance(job.source, Target):
            self._samples = trained.open(job.source, KEY)
        else:
            self._read = self._reading(job.source)

    def generates(self, _: None) -> bool:
        return self._task.generates

    def fields_used(self, _: None) -> list[str]:
        """A sentence on the fields that the model gets, where a record has named ones."""
        return [f"The model gets: {listed(self._used)}."] if self._used else []

    def size(self, _: None) -> int:
        if self._samples is None or self._samples.size is None:
            raise InputError(f"{KEY} is a stream. mpt predict needs a Dataset with a length, or a file.")
        return self._samples.size

    def on_records(self, batch: tuple[int, list[Record]]) -> list[Prediction]:
        number, records = batch
        seed_generators(self._loaded.device, self._job.seed, number)
        return in_parts(self._predict_records, records)

    def on_samples(self, indices: np.ndarray) -> list[Prediction]:
        seed_generators(self._loaded.device, self._job.seed, int(indices[0]))
        return in_parts(self._predict_samples, indices.tolist())

    def _reading(self, source: FileSource) -> Callable[[Record], dict[str, Any]]:
        task = self._task
        if not task.kinds or isinstance(find_reader(source, KEY)[0], ArrayReader):
            names = source.fields
            return lambda record: (
                record.fields
                | ({"input": record.fields[names.input]} if names.input in record.fields else {})
            )
        records = RecordSet.find(source, KEY, task.pretrained, task.kinds, False, task.config.data.reading)
        first = next(records.reader.records(records.files), Record({}, KEY)).fields
        # Alpaca and ShareGPT files often have a `prompt` as well, which may spell out the answer.
        present = set(map(folded, first))
        spare = present & {"instruction", "conversations"} and not present & {"completion", "chosen"}
        if spare and source.fields.prompt == "prompt" and task.trained_on in ("messages", "instructions"):
            source = source.model_copy(update={"ignore": [*(source.ignore or ()), "prompt"]})
            records = RecordSet.find(
                source, KEY, task.pretrained, task.kinds, False, task.config.data.reading
            )
        shape = records.shape
        self._used = [own for name, own in shape.columns(first).items() if name not in shape.layout.answers]
        return lambda record: shape.read(record.fields, record.folder)

    def _predict_records(self, records: Sequence[Record]) -> list[Prediction]:
        try:
            inputs = list(map(self._read, records))
            for text in _texts(inputs):
                require_encodable(text)
            with self._loaded.running():
                return self._task.predict(self._model, inputs, self._job.sampling)
        except BadRecord:
            if len(records) > 1:  # one at a time, to find which it is
                return [prediction for record in records for prediction in self._predict_records([record])]
            with errors_at(records[0].place):
                raise

    def _predict_samples(self, indices: Sequence[int]) -> list[Prediction]:
        assert self._samples is not None
        batch = to_device(self._samples.fetch(np.array(indices), 0), self._loaded.device)
        with self._loaded.running(), errors_at(f"{KEY}, from sample {indices[0]}"):
            predictions = self._task.predict_batch(self._model, batch, self._job.sampling)
        if len(predictions) != len(indices):
            raise InputError(f"the model gave {len(predictions)} rows of output for {len(indices)} samples.")
        return predictions


def _samples(
    pool: InferencePool[Predictor], total: int, batch_size: int
) -> Iterator[tuple[Record, Prediction]]:
    batches = (np.arange(start, min(start + batch_size, total)) for start in range(0, total, batch_size))
    for index, prediction in enumerate(
        itertools.chain.from_iterable(pool.map(Predictor.on_samples, batches))
    ):
        yield Record({"index": index}, f"sample {index}"), prediction


def _records(
    pool: InferencePool[Predictor], records: Iterable[Record], batch_size: int
) -> Iterator[tuple[Record, Prediction]]:
    sent: collections.deque[list[tuple[int, Record]]] = collections.deque()

    def batches() -> Iterator[list[Record]]:
        numbered = enumerate(records)
        while window := list(itertools.islice(numbered, BATCHES_SORTED * batch_size)):
            window.sort(key=lambda entry: -sum(map(len, _texts(entry[1].fields))))
            for start in range(0, len(window), batch_size):
                sent.append(window[start : start + batch_size])
                yield [record for _, record in sent[-1]]

    waiting: dict[int, tuple[Record, Prediction]] = {}
    position = 0
    for predictions in pool.map(Predictor.on_records, enumerate(batches())):
        for (index, record), prediction in zip(sent.popleft(), predictions, strict=True):
            waiting[index] = record, prediction
        while position in waiting:
            yield waiting.pop(position)
            position += 1


def _texts(value: Any) -> Iterator[str]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, str))


def _without_content(value: Any) -> Any:
    """Return a value with each stored image in it replaced by its path."""
    if isinstance(value, list):
        return list(map(_without_content, value))
    if not isinstance(value, dict):
        return None if isinstance(value, bytes) else value
    if isinstance(value.get("bytes"), bytes):
        return value.get("path")
    return {key: _without_content(each) for key, each in value.items()}


def _row(index: int, record: Record, prediction: Prediction) -> tuple[Row, list[str]]:
    """The record's own fields and the prediction, with what the user should know of them."""
    remarks = [prediction.pop(REMARK)] if REMARK in prediction else []
    row: Row = {}
    for name, value in record.fields.items():
        if name == "input" and isinstance(value, np.ndarray | np.generic):
            name, value = "index", index
        elif isinstance(value, Path) and "path" not in record.fields:
            name = "path"
        elif isinstance(value, dict) and isinstance(
            value.get("bytes"), bytes
        ):  # an image, as `datasets` has it
            name, value = (name if "path" in record.fields else "path"), value.get("path")
        elif isinstance(value, bytes):
            continue
        elif isinstance(value, list):
            value = _without_content(value)
        if name in prediction:
            remarks.append(f'have a field "{name}" of their own, which is written as "input_{name}"')
            name = f"input_{name}"
        row[name] = value
    return row | prediction, remarks

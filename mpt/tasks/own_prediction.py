"""Predictions of a built-in model or your own: a class where the run classifies, else the output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpt.config import Config, Target
from mpt.config.targets import load_target
from mpt.data.batches import TARGET_KEYS, outline
from mpt.data.datasets.arrays import source_from_arrays
from mpt.data.readers.npz import INPUT_NAMES
from mpt.data.records.fields import from_cell, shown
from mpt.data.records.kinds import BadRecord
from mpt.errors import InputError
from mpt.tasks.prediction import Prediction, class_predictions


class _Keywords(dict[str, Any]):
    """A batch's several inputs, which the model takes by name."""


def batch_of(records: Sequence[Mapping[str, Any]], model: nn.Module, config: Config) -> Any:
    """The records' inputs, scaled and collated as those of an array file are in training."""
    rows = [_array(record, model) for record in records]
    if len({row.shape for row in rows}) > 1:
        raise BadRecord("the inputs differ in shape")
    [inputs] = source_from_arrays(np.stack(rows), None).fetch(np.arange(len(rows)), 0)
    collate = config.data.val_collate or config.data.collate
    if collate is None:
        return inputs
    targets = [torch.as_tensor(record.get("target", 0)) for record in records]
    return load_target(collate, "data.collate")(list(zip(inputs, targets, strict=True)))


def predict_own(model: nn.Module, batch: Any, config: Config, names: list[str] | None) -> list[Prediction]:
    inputs = _input_of(batch)
    try:
        output = model(**inputs) if isinstance(inputs, _Keywords) else model(inputs)
    except TypeError as error:
        if config.step is None:
            raise
        raise InputError(
            f"mpt predict calls model(input), with {outline(inputs)}, and that failed: {error}. "
            "For a model that only its `step` can call, use `mpt export` and call it yourself."
        ) from None
    output = getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        return [{"prediction": row} for row in _rows(output)]
    if config.loss == "bce" and output[0].numel() == 1:
        logits = output.reshape(-1, 1)
        return class_predictions(torch.cat([torch.zeros_like(logits), logits], 1), names)
    if output.ndim < 2 or not (names or _classifies(config)):
        return [{"prediction": row} for row in _rows(output)]
    if output.ndim == 2:
        return class_predictions(output, names)
    # As in the loss: a 3-D output has its classes last, and a larger one second.
    return [{"prediction": row} for row in output.argmax(2 if output.ndim == 3 else 1).tolist()]


def _array(record: Mapping[str, Any], model: nn.Module) -> np.ndarray:
    value = next((record[name] for name in INPUT_NAMES if name in record), None)
    if value is None:
        raise BadRecord(
            f"this model takes numbers, and the record has the fields {', '.join(record)}. Give records such "
            'as {"input": [0.5, 1]}, an .npz file, or a target that returns a Dataset, as in data.py:test_set'
        )
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    # JSON does not tell 1 from 1.0, and only an embedding wants whole numbers.
    takes_indices = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    try:
        array = np.array(from_cell(value))
        return array if takes_indices and array.dtype.kind == "i" else array.astype(np.float32)
    except (ValueError, TypeError):
        raise BadRecord(f"the input must be a number or an array of numbers, not {shown(value)}") from None


def _input_of(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        return batch[0]
    if isinstance(batch, Mapping):
        inputs = _Keywords({key: value for key, value in batch.items() if key not in TARGET_KEYS})
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs
    raise InputError(
        f"mpt predict needs inputs, or samples of (input, target), but a batch is {outline(batch)}."
    )


def _classifies(config: Config) -> bool:
    if isinstance(config.loss, Target):
        name = config.loss.target.rpartition(":")[2].lower().replace("_", "")
        return "binary" not in name and ("crossentropy" in name or "nllloss" in name)
    return config.step is None and config.loss in (None, "cross_entropy")


def _rows(output: Any) -> list[Any]:
    """For each sample, its part of every tensor in the output."""
    if isinstance(output, Tensor) and output.ndim:
        return output.tolist()
    if isinstance(output, Mapping | tuple | list):
        named = output.items() if isinstance(output, Mapping) else enumerate(output)
        parts = {key: part.tolist() for key, part in named if isinstance(part, Tensor) and part.ndim}
        if len({len(part) for part in parts.values()}) == 1:
            rows = zip(*parts.values(), strict=True)
            return [
                dict(zip(parts, row, strict=True)) if isinstance(output, Mapping) else list(row)
                for row in rows
            ]
    raise InputError(
        f"mpt predict needs tensors with a row for each sample, but the model gave {outline(output)}."
    )

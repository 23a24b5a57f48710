"""Whatever a user's target returned, as a source."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torch.utils.data import Subset as TorchSubset

from mpt.data.batches import outline
from mpt.data.datasets.arrays import ArraySource
from mpt.data.datasets.collate import Collate, stack
from mpt.data.datasets.map_style import DatasetSource
from mpt.data.datasets.streams import StreamSource
from mpt.data.source import Source, Subset
from mpt.errors import InputError

BATCHES_KEPT = 4  # of a stream, for probes and replays


def source_of(dataset: Any, collate: Collate, key: str, seed: int, batch_size: int) -> Source:
    if isinstance(dataset, DataLoader):
        raise InputError(
            f"{key}: the target returned a DataLoader. Return its dataset: mpt does the batching."
        )
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise InputError(
            f"{key}: an iterator can be read only once. Return an IterableDataset that makes it."
        )
    if collate is stack:
        if (arrays := _as_arrays(dataset)) is not None:
            return arrays
        dataset = _with_tensors(dataset)
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not indexed):
        return StreamSource(dataset, collate, seed, keep=BATCHES_KEPT * batch_size)
    if not indexed or (isinstance(dataset, Mapping) and 0 not in dataset):
        raise InputError(
            f"{key}: the target must return a Dataset with __len__ and __getitem__, or an IterableDataset. "
            f"It returned {outline(dataset)}."
        )
    return DatasetSource(dataset, collate, seed)


def _as_arrays(dataset: Any) -> Source | None:
    """Exact types only: a subclass may do anything in __getitem__."""
    if type(dataset) is TensorDataset:
        return ArraySource(dataset.tensors)
    if type(dataset) is TorchSubset and (whole := _as_arrays(dataset.dataset)) is not None:
        return Subset(whole, np.asarray(dataset.indices, np.int64) % max(whole.size or 0, 1))
    return None


def _with_tensors(dataset: Any) -> Any:
    """A Hugging Face dataset gives Python lists by default, which torch's collate would transpose."""
    datasets = sys.modules.get("datasets")
    if not getattr(datasets, "DatasetDict", None):
        return dataset
    assert datasets is not None
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
        return dataset.with_format("torch", columns=dataset.format["columns"])
    return dataset.with_format("torch") if isinstance(dataset, datasets.IterableDataset) else dataset

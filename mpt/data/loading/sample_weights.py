"""`data.sample_weights`: how likely each training sample is to be drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mpt.config import Config, Target
from mpt.config.targets import call_target
from mpt.data.batches import TARGET_KEYS, outline
from mpt.data.progress import ProgressBar
from mpt.data.seeding import borrowed_generators, seed_like_a_script
from mpt.data.source import Source
from mpt.errors import InputError

KEY = "data.sample_weights"
SCAN_SAMPLES = 256  # fetched at a time from memory


def weigh_samples(config: Config, train: Source, dataset: Any, kept: np.ndarray | None) -> np.ndarray:
    """A weight for each sample of `train`.

    `dataset` is the training data as the user knows it, and `kept` what `val_fraction` left of it.
    """
    setting = config.data.sample_weights
    if train.size is None:
        raise InputError(f"{KEY} cannot draw from a stream. Weigh the samples in the stream's own code.")
    if not isinstance(setting, Target):
        with train.preserved():
            _, classes, counts = np.unique(_classes(train), return_inverse=True, return_counts=True)
        return 1 / counts[classes]
    with borrowed_generators(), train.preserved():
        seed_like_a_script(config.seed)
        weights = _checked(call_target(setting, KEY, dataset), len(dataset))
    weights = weights if kept is None else weights[kept]
    if not weights.any():
        raise InputError(f"{KEY}: every training sample has the weight 0.")
    return weights


def _checked(given: Any, size: int) -> np.ndarray:
    try:
        weights = np.asarray(given.detach().cpu().double() if torch.is_tensor(given) else given, np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape != (size,):
        returned = f"the shape {weights.shape}" if weights.size else outline(given)
        raise InputError(
            f"{KEY} must return one number for each of the {size:,} samples, those held out by "
            f"val_fraction included. It returned {returned}."
        )
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(
            f"{KEY}: sample {wrong[0]} has the weight {weights[wrong[0]]}. It must be 0 or more."
        )
    return weights


def _classes(source: Source) -> np.ndarray:
    """Each sample's class. Unless the source knows them, every sample is fetched."""
    if source.class_indices is not None:
        return source.class_indices
    # One at a time from a user's data set, whose collate need not pad beyond a micro-batch.
    size, step = source.size or 0, SCAN_SAMPLES if source.in_memory else 1
    bar, classes = ProgressBar("Counting classes", size), np.empty(size, np.int64)
    for start in range(0, size, step):
        indices = np.arange(start, min(start + step, size))
        classes[indices] = _labels(source.fetch(indices, 0), len(indices))
        bar.advance(len(indices))
    bar.finish()
    return classes


def _labels(batch: Any, samples: int) -> np.ndarray:
    labels = None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in TARGET_KEYS if key in batch), None)
    elif isinstance(batch, tuple | list) and len(batch) == 2:
        labels = batch[1]
    if not isinstance(labels, torch.Tensor) or labels.numel() != samples or (labels.double() % 1).any():
        found = (
            f"a batch is {outline(batch)}" if labels is None else f"a batch's labels are {outline(labels)}"
        )
        raise InputError(
            f"{KEY}: balanced needs one class for each sample, but {found}. "
            "Give a target that returns the weights."
        )
    return labels.reshape(-1).long().cpu().numpy()

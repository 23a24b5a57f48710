"""Turns a padded batch into the model's input: one row without padding, or a padded row for each sample."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpt.data.batches import IGNORE, on_host, pinned
from mpt.devices.kinds import is_host

FIELDS = frozenset({"input_ids", "attention_mask", "labels", "position_ids"})
MIN_SHARED = 0.03  # of a row's tokens. Sharing fewer would not pay for the copies that attention then makes
MOST_PADDING = 1 / 3  # of the real tokens of a group of samples that attention takes together


class Sample(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray  # what each position is to predict, or IGNORE
    row: int  # in the padded batch


class Groups(NamedTuple):
    """A joined row as groups of samples, each of which attention takes in one call."""

    shapes: list[tuple[int, int]]  # the number of samples, and their length
    spread: Tensor | None  # picks the row's positions so that the groups lie end to end
    gather: Tensor | None  # picks the row's positions back out of those


@dataclass(frozen=True)
class Layout:
    """Where the samples lie in a joined row.

    Where samples share a prefix, the row holds it once. `spread` then picks the row's positions so that
    whole samples lie end to end, and `gather` picks the row's positions back out of those.
    """

    lengths: list[int]
    device: torch.device
    spread: Tensor | None = None
    gather: Tensor | None = None

    @cached_property
    def bounds(self) -> Tensor:
        return _tensor(np.cumsum([0, *self.lengths], dtype=np.int32), self.device)

    @cached_property
    def padded_groups(self) -> Groups:
        """The samples in a few groups of like length, each padded on the right with its own last token."""
        lengths, starts = np.array(self.lengths), np.cumsum([0, *self.lengths])
        groups: list[list[int]] = []
        for sample in np.argsort(-lengths, kind="stable"):
            larger = lengths[[*groups[-1], sample]] if groups else None
            if larger is None or len(larger) * larger[0] > (1 + MOST_PADDING) * larger.sum():
                groups.append([])
            groups[-1].append(sample)
        rows = [starts[s] + np.arange(lengths[g[0]]).clip(max=lengths[s] - 1) for g in groups for s in g]
        places = np.concatenate(rows)
        spread, gather = (_tensor(a, self.device) for a in (places, np.unique(places, return_index=True)[1]))
        if self.spread is not None and self.gather is not None:
            spread, gather = self.spread[spread], gather[self.gather]
        return Groups([(len(group), self.lengths[group[0]]) for group in groups], spread, gather)


@dataclass(frozen=True)
class Rows:
    """The model's keyword arguments, and the counted tokens among its flattened positions."""

    inputs: dict[str, Tensor]
    positions: Tensor
    targets: Tensor
    batch_rows: Tensor  # the row of the padded batch that each counted token came from
    distinct: Tensor  # `positions`, sorted and without the repeats that shared prefixes make
    host_targets: np.ndarray
    layout: Layout | None = None


def split_samples(batch: Mapping[str, Tensor], trim: bool) -> list[Sample] | None:
    """The samples of a batch, or None if it has other fields, gaps, or positions of its own design.

    A row holds several samples where its `position_ids` start again from 0. With `trim`, a sample ends at
    its last position that has a target, since nothing after that can reach the loss.
    """
    if not batch.keys() <= FIELDS or any(value.shape != batch["input_ids"].shape for value in batch.values()):
        return None
    arrays = {name: on_host(value).long().numpy() for name, value in batch.items()}
    tokens, labels = arrays["input_ids"], arrays.get("labels")
    real = arrays.get("attention_mask", np.ones_like(tokens)) != 0
    samples = []
    for row, length in enumerate(real.sum(axis=1)):
        if not real[row, :length].all() or (labels is not None and (labels[row, length:] != IGNORE).any()):
            return None
        positions = arrays["position_ids"][row, :length] if "position_ids" in arrays else np.arange(length)
        for part in np.split(np.arange(length), np.flatnonzero(positions[1:] == 0) + 1):
            if not np.array_equal(positions[part], np.arange(len(part))):
                return None
            targets = np.append((tokens if labels is None else labels)[row, part[1:]], IGNORE)
            end = np.flatnonzero(targets != IGNORE).max(initial=-1) + 1 if trim else len(part)
            if end:
                samples.append(Sample(tokens[row, part[:end]], targets[:end], row))
    # Sharded workers must all call the model, even one whose batch has nothing to learn.
    return samples or [Sample(tokens[0, :1], np.array([IGNORE]), 0)]


def joined(samples: list[Sample], device: torch.device, share_prefixes: bool) -> Rows:
    """All samples in one row, with positions that start again at each."""
    tokens = np.concatenate([sample.tokens for sample in samples])
    lengths = [len(sample.tokens) for sample in samples]
    position_ids = np.concatenate([np.arange(length) for length in lengths])
    places, layout = np.arange(len(tokens)), Layout(lengths, device)
    if share_prefixes:
        kept, spread = np.unique(_first_occurrences(samples), return_inverse=True)
        if len(kept) <= (1 - MIN_SHARED) * len(tokens):
            tokens, position_ids, places = tokens[kept], position_ids[kept], spread
            layout = Layout(lengths, device, _tensor(spread, device), _tensor(kept, device))
    inputs = {"input_ids": tokens[None], "position_ids": position_ids[None]}
    return _rows(inputs, samples, places, device, layout)


def padded(samples: list[Sample], device: torch.device) -> Rows:
    """A row for each sample, padded on the right."""
    lengths = np.array([len(sample.tokens) for sample in samples])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate([sample.tokens for sample in samples])
    inputs = {"input_ids": tokens, "attention_mask": real.astype(np.int64)}
    return _rows(inputs, samples, np.flatnonzero(real), device, None)


def as_given(batch: Mapping[str, Tensor]) -> Rows:
    """The batch unchanged, for one that `split_samples` cannot take apart."""
    inputs = dict(batch)
    given, mask = inputs.pop("labels", None), inputs.get("attention_mask")
    labels = on_host(inputs["input_ids"] if given is None else given).long().numpy()
    if given is None and mask is not None:
        labels = np.where(on_host(mask).numpy() == 0, IGNORE, labels)
    rows, columns = np.nonzero(labels[:, 1:] != IGNORE)
    positions, targets = rows * labels.shape[1] + columns, labels[rows, columns + 1]
    return _counted(inputs, positions, targets, rows, inputs["input_ids"].device, None)


def _first_occurrences(samples: list[Sample]) -> np.ndarray:
    """For each token of the samples laid end to end, one place that has the same tokens up to it."""
    ends = np.cumsum([len(sample.tokens) for sample in samples])
    places = np.split(np.arange(ends[-1]), ends[:-1])
    # In sorted order, a sample's longest common prefix with any earlier one is that with its neighbour.
    order = sorted(range(len(samples)), key=lambda index: samples[index].tokens.tobytes())
    for before, index in itertools.pairwise(order):
        ours, theirs = samples[index].tokens, samples[before].tokens
        shorter = min(len(ours), len(theirs))
        common = np.flatnonzero(ours[:shorter] != theirs[:shorter]).min(initial=shorter)
        places[index][:common] = places[before][:common]
    return np.concatenate(places)


def _rows(
    inputs: dict[str, np.ndarray],
    samples: list[Sample],
    places: np.ndarray,
    device: torch.device,
    layout: Layout | None,
) -> Rows:
    targets = np.concatenate([sample.targets for sample in samples])
    batch_rows = np.repeat([sample.row for sample in samples], [len(sample.tokens) for sample in samples])
    counted = targets != IGNORE
    moved = {name: _tensor(array, device) for name, array in inputs.items()}
    return _counted(moved, places[counted], targets[counted], batch_rows[counted], device, layout)


def _counted(
    inputs: dict[str, Tensor],
    positions: np.ndarray,
    targets: np.ndarray,
    batch_rows: np.ndarray,
    device: torch.device,
    layout: Layout | None,
) -> Rows:
    arrays = positions, targets, batch_rows, np.unique(positions)
    moved = _tensor(np.concatenate(arrays), device).split([len(array) for array in arrays])
    return Rows(inputs, moved[0], moved[1], moved[2], moved[3], targets, layout)


def _tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Return the array on the device. From memory that is not pinned, the copy could make the host wait."""
    tensor = torch.from_numpy(array)
    return tensor if is_host(device) else pinned(tensor).to(device, non_blocking=True)

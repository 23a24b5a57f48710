"""What a pass yields for a loss over the whole batch: tensors with a row for each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt.data.batches import outline
from mpt.errors import InputError
from mpt.precision.emulation import widen
from mpt.tasks.output import LossOutput, read_output

FEATURES = "mpt.features"  # among a validation's sums, numbered: all rows of each feature


@dataclass(frozen=True)
class Features:
    tensors: tuple[Tensor, ...]  # fp32 in place of a half type, so that all workers' agree
    logged: LossOutput  # the step's scalars and sums, weighted by its rows

    def detached(self) -> tuple[Tensor, ...]:
        """Copies, since a view, such as a first token's state, would keep all that it is cut from."""
        return tuple(each.detach().clone() for each in self.tensors)


def join_rows(parts: Sequence[tuple[np.ndarray, Sequence[Tensor]]]) -> tuple[Tensor, ...]:
    """Each feature's rows from all passes, in order. A part is its samples' places, and its features."""
    forms = {tuple((*each.shape[1:],) for each in tensors) for _, tensors in parts}
    if len(forms) > 1:
        raise InputError(
            "`step`: the rows of a feature must have one shape in every pass, but two passes gave "
            f"{' and '.join(str(list(form)) for form in sorted(forms)[:2])}. Pool them, or pad them "
            "to a fixed size."
        )
    places = np.concatenate([own[: len(tensors[0])] for own, tensors in parts])
    order = torch.from_numpy(np.argsort(places, kind="stable"))
    return tuple(torch.cat(column)[order] for column in zip(*(tensors for _, tensors in parts), strict=True))


def read_features(result: Any, samples: int, key: str) -> Features:
    """`result` is what the function under `key` returned for this many samples."""
    if not isinstance(result, Mapping) or "features" not in result or {"loss", "weight"} & set(result):
        raise InputError(
            f'with `batch_loss`, `{key}` must return {{"features": ...}}, and leave "loss" and "weight" to '
            f"`batch_loss`; got {outline(result)}."
        )
    given = result["features"]
    tensors = tuple(given) if isinstance(given, tuple | list) and given else (given,)
    lengths = {len(each) if isinstance(each, Tensor) and each.ndim else -1 for each in tensors}
    if len(lengths) > 1 or not 0 <= (rows := lengths.pop()) <= samples:
        raise InputError(
            f'`{key}`: "features" must be a tensor or a tuple of them, with a row for each of the {samples} '
            f"samples; got {' and '.join(map(outline, tensors))}."
        )
    logged = {name: value for name, value in result.items() if name != "features"}
    return Features(tuple(map(widen, tensors)), read_output({**logged, "loss": torch.zeros(())}, rows, key))

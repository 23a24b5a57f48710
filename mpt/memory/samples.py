"""The batches that a pass is traced on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpt.config import Config
from mpt.data.batches import IGNORE, leaves
from mpt.data.images.processor import is_per_token
from mpt.data.source import Source, spread
from mpt.memory.planner.inputs import TokenLengths

GROWTH = 8  # from one traced size to the next
MOST_BYTES = 2**23  # no batch is fetched after one this large; a pass is linear in its size by then
SURVEYED = 256  # samples, from which the share of counted tokens is estimated


def longest_batches(source: Source, least: int, batch_size: int) -> dict[int, Any]:
    """Return batches of the longest sample where lengths are known, and else of the first samples.

    Where samples have pictures, it is the one with the most pixels, padded to the longest.
    """

    def fetch(count: int) -> Any:
        if source.lengths is not None and source.picture_pixels is not None:
            return _lengthened(
                source.fetch(np.full(count, source.picture_pixels.argmax()), 0), source.lengths.max()
            )
        if source.lengths is not None:
            return source.fetch(np.full(count, source.lengths.argmax()), 0)
        return source.fetch(np.arange(count) % (source.size or count), 0)

    return batches_of(fetch, least, batch_size)


def _lengthened(batch: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    """Return the batch with each row's last token repeated up to that length."""
    columns = np.arange(length).clip(max=batch["input_ids"].shape[1] - 1)
    return {name: value[:, columns] if is_per_token(name) else value for name, value in batch.items()}


def all_counted(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a language model's batch with a label for every token, as the head's memory must allow for."""
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)}


def counted_share(source: Source) -> float | None:
    """Return the share of a language model's tokens that count in the loss, for text of uneven length."""
    if source.lengths is None or source.picture_pixels is not None:
        return None
    batch = source.fetch(spread(len(source.lengths), SURVEYED), 0)
    if not isinstance(batch, Mapping) or not {"input_ids", "attention_mask", "labels"} <= batch.keys():
        return None  # as a user's collate function may have it
    return float((batch["labels"] != IGNORE).sum() / batch["attention_mask"].sum())


def batches_of(fetch: Callable[[int], Any], least: int, batch_size: int) -> dict[int, Any]:
    """Return batches by size, from `least` samples up to a whole batch."""
    batches = {least: fetch(least)}
    while (size := max(batches)) < batch_size and (
        len(batches) < 2 or batch_bytes(batches[size]) < MOST_BYTES
    ):
        larger = min(GROWTH * size, batch_size)
        batches[larger] = fetch(larger)
    return batches


def token_lengths(config: Config, source: Source) -> TokenLengths | None:
    """Return the lengths, if passes are cut by tokens and every sample's are known without loading it."""
    if (
        source.picture_pixels is not None
    ):  # a pass of few tokens may hold many pictures, so it is planned in samples
        return None
    if source.lengths is not None:
        return lengths_of(config, int(source.lengths.max()), float(source.lengths.mean()))
    window = source.tokens_per_sample
    return lengths_of(config, window, window) if window else None


def lengths_of(config: Config, longest: int, mean: float) -> TokenLengths | None:
    given = config.train.micro_batch_tokens
    if config.model.hf is None or config.step is not None or given is None:
        return None
    return TokenLengths(longest=longest, mean=mean, per_pass=None if given == "auto" else given)


def batch_bytes(batch: Any) -> int:
    return sum(each.nbytes for each in leaves(batch) if isinstance(each, Tensor))


def smallest_pass(config: Config, model: nn.Module) -> int:
    """Return the fewest samples in one pass: BatchNorm needs two."""
    if config.train.min_micro_batch_size != "auto":
        return config.train.min_micro_batch_size
    return 2 if has_batch_norm(model) else 1


def has_batch_norm(model: nn.Module) -> bool:
    """Return whether a layer normalises by its pass's statistics, as one kept in eval mode does not."""
    norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    return any(norm.training or not model.training or not norm.track_running_stats for norm in norms)

"""Turning a list of samples into a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from mpt.data.batches import IGNORE, outline
from mpt.errors import InputError

Collate = Callable[[list[Any]], Any]

MODEL_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
LOSS_MASKS = ("completion_mask", "assistant_masks")


def stack(samples: list[Any]) -> Any:
    """torch's default, with a message that says what to do when it cannot work."""
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(
            f"the samples cannot be stacked into a batch: {error}\n"
            "Return tensors of one shape, or set data.collate to a function that makes a batch of a list."
        ) from None


@dataclass(frozen=True)
class PadTokens:
    """The default for a Hugging Face model: tokenized samples, padded on the right to the longest.

    A sample that packs several documents gives a row for each.
    """

    pad_id: int
    own_step: bool  # a user's step gets every field; a model is given only those that it takes

    def __call__(self, samples: list[Any]) -> Any:
        first = samples[0]
        if not isinstance(first, Mapping) or "input_ids" not in first:
            if self.own_step or (isinstance(first, Mapping) and "pixel_values" in first):
                return stack(samples)
            raise InputError(
                f"model.hf needs samples with input_ids, but a sample is {outline(first)}. "
                "Tokenize them in your dataset, set data.collate, or give mpt a JSON Lines file."
            )
        samples = [document for sample in samples for document in split_documents(sample)]
        fills = {"input_ids": self.pad_id, "labels": IGNORE, "label": IGNORE}
        keys = [key for key in first if self.own_step or key in (*fills, *MODEL_INPUTS, *LOSS_MASKS)]
        batch = {key: _padded([sample[key] for sample in samples], fills.get(key, 0)) for key in keys}
        if "attention_mask" not in batch:
            lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
            batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        if "label" in batch:
            batch.setdefault("labels", batch["label"])
        for mask in (key for key in LOSS_MASKS if key in batch):
            batch["labels"] = batch.get("labels", batch["input_ids"]).masked_fill(batch[mask] == 0, IGNORE)
        return {
            key: value for key, value in batch.items() if self.own_step or key not in ("label", *LOSS_MASKS)
        }


def _padded(values: list[Any], fill: int) -> Any:
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError):
        return values
    return pad_sequence(tensors, True, fill) if tensors[0].ndim else torch.stack(tensors)


def split_documents(sample: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return a sample for each document that its owner has packed, with position_ids that restart.

    Fields with a value for each token are cut, and the others repeated.
    transformers keeps packed documents apart only in some models, and only without a mask or a cache.
    """
    length = len(sample["input_ids"])
    if not _for_each_token(sample.get("position_ids"), length):
        return [sample]
    if not all(_for_each_token(sample[key], length) for key in ("label", "labels") if key in sample):
        return [sample]  # one class for the whole sample
    positions = torch.as_tensor(sample["position_ids"])
    restarts = ((positions[1:] < positions[:-1]) | (positions[1:] == 0)).nonzero()[:, 0].add(1).tolist()
    if not restarts:
        return [sample]
    mask = torch.as_tensor(sample.get("attention_mask", [1] * length)) != 0
    documents: list[Mapping[str, Any]] = []
    for start, end in zip([0, *restarts], [*restarts, length], strict=True):
        if not mask[start:end].any():
            continue
        # A label on a document's first token is predicted from the document before, which so takes the token.
        reach = end + bool(
            end < length and "labels" in sample and mask[end] and sample["labels"][end] != IGNORE
        )
        document = {
            key: value[start:reach] if _for_each_token(value, length) else value
            for key, value in sample.items()
        }
        document["position_ids"] = positions[start] + torch.arange(reach - start)
        if "attention_mask" in sample:
            document["attention_mask"] = mask[start:reach].long()  # some packers number the documents in it
        documents.append(document)
    return documents or [sample]


def _for_each_token(value: Any, length: int) -> bool:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == length

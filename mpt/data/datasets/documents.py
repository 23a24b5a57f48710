"""Splits a sample that its owner has packed, with position_ids that restart, back into its documents."""

from collections.abc import Mapping
from typing import Any

import torch

from mpt.data.batches import IGNORE


def split_documents(sample: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """One sample for each document. Fields with a value for each token are cut, and the others repeated.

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

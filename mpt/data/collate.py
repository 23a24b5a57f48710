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
    """The default for a Hugging Face model: tokenized samples, padded on the right to the longest."""

    pad_id: int

    def __call__(self, samples: list[Any]) -> dict[str, torch.Tensor]:
        first = samples[0]
        if not isinstance(first, Mapping) or "input_ids" not in first:
            raise InputError(
                f"model.hf needs samples with input_ids, but a sample is {outline(first)}. "
                "Tokenize them in your dataset, set data.collate, or give mpt a JSON Lines file."
            )
        fills = {"input_ids": self.pad_id, "attention_mask": 0, "token_type_ids": 0}
        fills |= {"labels": IGNORE, "label": IGNORE}
        batch = {}
        for key in (key for key in fills if key in first):
            values = [torch.as_tensor(sample[key]) for sample in samples]
            joined = pad_sequence(values, True, fills[key]) if values[0].ndim else torch.stack(values)
            batch["labels" if key == "label" else key] = joined
        if "attention_mask" not in batch:
            lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
            batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        return batch

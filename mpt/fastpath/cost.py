"""What each sample of a batch costs a causal language model, by the arithmetic that it needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from mpt.data.batches import IGNORE


def sample_costs(batch: Mapping[str, Tensor], settings: Any, shared_prefixes: bool) -> np.ndarray:
    """In units of one token's way through the layers. `settings` is the model's config.

    A layer is taken to have 12 × width² weights. Only the config is read, so that all workers agree.
    """
    tokens, lengths = batch["input_ids"].numpy(), batch["attention_mask"].sum(1).numpy()
    costs = lengths.astype(np.float64)
    if shared_prefixes:
        costs -= np.flatnonzero((tokens != tokens[0]).any(0)).min(initial=lengths.min() - 1)
    width, layers = getattr(settings, "hidden_size", None), getattr(settings, "num_hidden_layers", None)
    if width and layers:
        counted = (batch["labels"] != IGNORE).sum(1).numpy()
        costs += counted * settings.vocab_size / (12 * width * layers) + lengths**2 / (3 * width)
    return costs

"""All the code that mpt needs beyond plain.py. train.yaml takes the place of its `main`."""

from plain import Batch, mean_loss
from torch import Tensor, nn


def step(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    _, lengths, _ = batch
    # The loss is a mean over letters. Told so, mpt takes the same step however the batch is divided.
    return {"loss": mean_loss(model, batch), "weight": lengths.sum()}

"""A user's dual encoder, whose loss needs the whole batch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.toys import rank


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
        self.rest = nn.Sequential(middle, nn.Dropout(dropout))
        self.head = nn.Linear(8, 4)  # used by the loss alone
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return self.rest(self.blocks(inputs))


def embed(model, batch, room=None):
    inputs, labels = batch
    if room and rank() == 1 and len(inputs) > room and model.log_scale != 1:
        torch.empty(2**60, dtype=torch.uint8)
    return {"features": (model(inputs), model(inputs.flip(1)), labels), "size": inputs.abs().mean()}


def loss(model, left, right, labels):
    """It depends on the order of the rows, and uses weights of its own."""
    scores = F.normalize(model.head(left)) @ F.normalize(model.head(right)).T * model.log_scale.exp()
    each = F.cross_entropy(scores, torch.arange(len(scores), device=scores.device), reduction="none")
    return (each * (1 + labels) * torch.linspace(0.5, 1.5, len(each)).to(each.device)).mean() / 2


def recording_embed(model, batch, folder):
    """Writes down whether each pass had a graph, and what it drew."""
    result = embed(model, batch)
    if model.log_scale != 1:  # past the trials and the first step
        with (Path(folder) / "passes").open("a") as file:
            print(int(torch.is_grad_enabled()), result["features"][0].sum().item(), file=file)
    return result


def centred_embed(model, batch):
    inputs, labels = batch
    return embed(model, (inputs - inputs.mean(0), labels))


def noisy_embed(model, batch):
    inputs, labels = batch
    return embed(model, (inputs + 0.3 * torch.randn_like(inputs), labels))


def spread_loss(output, target):
    """A `loss` that compares the samples of a pass."""
    return output.flatten(0, -2).mean(0).square().mean() + output[:, 0].var(0, correction=0).mean()


def hardest(model, output, target):
    return output.flatten().topk(12).values.mean() + F.cross_entropy(output, target)


def too_many_rows(model, batch):
    return {"features": model(batch[0]).repeat(2, 1)}

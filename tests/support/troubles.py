"""Jobs with one planted trouble each. They sleep in place of computing, so a busy machine changes little."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from tests.support.toys import points


class SlowDisk(Dataset):
    def __init__(self, seconds):
        self.inner, self.seconds = points(4000), seconds

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.inner[index]


class Hoarder(nn.Linear):
    """Keeps a tensor of `size` bytes from each pass, up to `most` of them."""

    def __init__(self, size, most):
        super().__init__(8, 3)
        self.size, self.most, self.kept = size, most, []

    def forward(self, inputs):
        time.sleep(0.025)
        if len(self.kept) < self.most:
            self.kept.append(torch.ones(self.size, dtype=torch.uint8))
        return super().forward(inputs)


def line(size=3200, outliers=()):
    """A linear regression, in which some samples may be recorded in the wrong unit."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(size, 8, generator=generator)
    targets = inputs.sum(1, keepdim=True) + 0.3 * torch.randn(size, 1, generator=generator)
    targets[list(outliers)] *= 300
    return TensorDataset(inputs, targets)


def linear():
    return nn.Linear(8, 1)


def noisy_labels(size, seed):
    inputs, labels = points(size, seed).tensors
    generator = torch.Generator().manual_seed(seed)
    wrong = torch.rand(size, generator=generator) < 0.2
    return TensorDataset(inputs, torch.where(wrong, torch.randint(3, (size,), generator=generator), labels))


def uneven_step(model, batch):
    """About one batch in five has a gradient a thousand times the others'."""
    inputs, labels = batch
    return F.cross_entropy(model(inputs).float(), labels) * (1000 if inputs[0, 7] > 0.85 else 1)

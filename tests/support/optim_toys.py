"""A model and optimizers for the tests of Muon and of several optimizers."""

import torch
from torch import nn


def deep():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 3))


def two_optimizers(groups, leave_out=0, share=False):
    """Adagrad makes its state in its constructor, and neither takes an empty list."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2 or share][leave_out:]
    return [
        torch.optim.RMSprop(matrices, lr=0.01, momentum=0.5, eps=1e-3),
        torch.optim.Adagrad(vectors, lr=0.1, eps=1e-2),
    ]

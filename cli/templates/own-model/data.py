"""Return any torch Dataset of (input, target). mpt shuffles, batches and shares it out."""

import torch
from torch.utils.data import Dataset, TensorDataset


def spirals(size: int) -> Dataset:
    """Points on three interleaved spirals, labelled by their arm."""
    arm = torch.arange(size) % 3
    radius = 0.2 + 2 * torch.rand(size)
    angle = 2 * torch.pi * arm / 3 + 2.5 * radius + 0.2 * torch.randn(size)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)

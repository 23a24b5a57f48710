"""The few numbers that each worker tells the others. They ride with the sum, in the same collective."""

import numpy as np
import torch
from torch import Tensor


class Post:
    """One worker's row of numbers. Those still on a GPU stay there until the step's one read-back."""

    def __init__(self, width: int) -> None:
        self.row = np.zeros(width)
        self.on_device: dict[int, Tensor] = {}

    def add(self, column: int, value: float | Tensor) -> None:
        if isinstance(value, Tensor) and not value.is_cpu:
            self.on_device[column] = self.on_device.get(column, 0.0) + value.float()
        else:
            self.row[column] += float(value)

    def clear(self, columns: slice) -> None:
        self.row[columns] = 0
        self.on_device.clear()

    def write(self, row: Tensor) -> None:
        row.copy_(torch.from_numpy(self.row).float(), non_blocking=True)
        for column, value in self.on_device.items():
            row[column].add_(value)

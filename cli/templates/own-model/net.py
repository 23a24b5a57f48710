"""Any nn.Module will do. It needs no device, dtype or autocast code."""

from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, 3)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.body(points))

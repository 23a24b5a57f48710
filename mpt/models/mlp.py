"""The built-in multi-layer perceptron."""

from torch import Tensor, nn


class MLP(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, width: int = 1024, depth: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for layer in range(depth):
            layers += [nn.Linear(width if layer else inputs, width), nn.ReLU(), nn.Dropout(dropout)]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(width if depth else inputs, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.reshape(len(inputs), -1).to(self.head.weight.dtype)))

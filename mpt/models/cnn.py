"""The built-in convolutional network."""

from torch import Tensor, nn

MAX_GRID = 7  # larger feature maps are pooled to this, so the head does not grow with the image


class CNN(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int, int],
        outputs: int,
        width: int = 16,
        depth: int = 3,
        hidden: int = 160,
        dropout: float = 0.0,
    ) -> None:
        """`shape` is (channels, height, width). Each block has twice the channels of the one before."""
        super().__init__()
        self.shape = tuple(shape)
        channels, rows, columns = shape
        blocks: list[nn.Module] = []
        for level in range(depth):
            layers: list[nn.Module] = [nn.Conv2d(channels, width << level, 3, padding=1, bias=False)]
            channels = width << level
            # Pooling first leaves the norm and the activation a quarter of the values.
            if level < depth - 1 and min(rows, columns) >= 4:
                layers.append(nn.MaxPool2d(2))
                rows, columns = rows // 2, columns // 2
            blocks.append(nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU()))
        self.blocks = nn.Sequential(*blocks)
        grid = min(rows, MAX_GRID), min(columns, MAX_GRID)
        self.pool = nn.Identity() if grid == (rows, columns) else nn.AdaptiveAvgPool2d(grid)
        self.neck = nn.Sequential(
            nn.Flatten(), nn.Linear(channels * grid[0] * grid[1], hidden), nn.ReLU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(hidden, outputs)

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(len(images), *self.shape).to(self.head.weight.dtype)
        return self.head(self.neck(self.pool(self.blocks(images))))

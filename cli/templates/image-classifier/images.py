"""Replace Shapes with your own Dataset of (image, class), such as torchvision's ImageFolder."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

SIDE = 24


class Shapes(Dataset):
    """A disc, a square, a ring or a cross, in a random colour and place, on noise."""

    def __init__(self, size: int, seed: int = 0, augment: bool = False) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % 4
        self.images = torch.stack([draw(int(label), generator) for label in self.labels])
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        # mpt seeds these draws for each sample and epoch, so a resumed run sees the same images.
        if self.augment:
            image = image.flip(2) if torch.rand(()) < 0.5 else image
            image = image * (0.8 + 0.4 * torch.rand(()))
        return image, self.labels[index]


def draw(label: int, generator: torch.Generator) -> Tensor:
    row, column = torch.randint(7, SIDE - 7, (2,), generator=generator)
    y, x = (torch.arange(SIDE)[:, None] - row).abs(), (torch.arange(SIDE) - column).abs()
    radius, inside = (x**2 + y**2).sqrt(), torch.maximum(x, y) <= 5
    shape = [radius <= 6, inside, (radius <= 6) & (radius >= 4), inside & (torch.minimum(x, y) <= 1)][label]
    colour = 0.4 + 0.6 * torch.rand(3, 1, 1, generator=generator)
    return shape * colour + 0.2 * torch.randn(3, SIDE, SIDE, generator=generator)

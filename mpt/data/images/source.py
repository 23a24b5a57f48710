"""Batches of labelled images, decoded, augmented and preprocessed as they are fetched."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mpt.data.images.store import ImageStore
from mpt.data.source import Source

if TYPE_CHECKING:
    from PIL.Image import Image

LEAST_AREA = 0.7  # of a random crop, as a share of the image
MOST_STRETCH = 4 / 3


@dataclass(frozen=True)
class Preprocessing:
    """A Hugging Face model's own image processor, or else a square of `size` pixels from 0 to 1."""

    processor: Any
    size: int

    def __call__(self, images: Sequence["Image"]) -> Tensor:
        if self.processor is not None:
            return self.processor(images=list(images), return_tensors="pt")["pixel_values"]
        from PIL import ImageOps

        squares = np.stack([np.asarray(ImageOps.fit(image, (self.size, self.size))) for image in images])
        return torch.from_numpy(squares).permute(0, 3, 1, 2).contiguous().float().div_(255)


class ImageSource(Source):
    """A batch is a Hugging Face model's `pixel_values` and `labels`, or else (input, target)."""

    def __init__(
        self,
        store: ImageStore,
        classes: np.ndarray,
        preprocessing: Preprocessing,
        seed: int | None,
        mirror: bool = False,
    ) -> None:
        """`classes` numbers the store's labels. With a `seed`, training samples are augmented."""
        self._mirror = mirror
        self._store, self._preprocessing, self._seed = store, preprocessing, seed
        self._labels = classes[store.labels]
        self.class_indices = self._labels
        self._training = False
        self.size = len(store)

    def for_training(self) -> "ImageSource":
        source = copy.copy(self)
        source._training = True
        return source

    def fetch(self, indices: np.ndarray, epoch: int) -> Any:
        pixels = torch.cat([self._preprocessing([self._image(index, epoch)]) for index in indices.tolist()])
        labels = torch.from_numpy(self._labels[indices])
        named = self._preprocessing.processor is not None
        return {"pixel_values": pixels, "labels": labels} if named else [pixels, labels]

    def digest(self) -> str:
        return self._store.digest()

    def marks(self) -> np.ndarray:
        return self._store.marks

    def _image(self, index: int, epoch: int) -> "Image":
        image = self._store.image(index)
        if not self._training or self._seed is None:
            return image
        return crop_and_flip(image, np.random.default_rng([self._seed, epoch, index]), self._mirror)


def crop_and_flip(image: "Image", draw: np.random.Generator, mirror: bool) -> "Image":
    """Return a random crop at the image's own size. With `mirror`, half of them are mirrored."""
    from PIL import Image

    area, stretch = draw.uniform(LEAST_AREA, 1), MOST_STRETCH ** draw.uniform(-1, 1)
    width = image.width * min(1, math.sqrt(area * stretch))
    height = image.height * min(1, math.sqrt(area / stretch))
    left, top = draw.uniform(0, image.width - width), draw.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    cropped = image.resize(image.size, Image.Resampling.BICUBIC, box)
    return cropped.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror and draw.random() < 0.5 else cropped

"""Data sets, steps and metrics of the kinds that users bring."""

import os
import random
from collections import namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset, IterableDataset

Box = namedtuple("Box", ["low", "high"])


class Augmented(Dataset):
    """Only samples from `first_drawing` on draw, from one generator."""

    def __init__(self, generator="torch", first_drawing=0):
        self.generator, self.first_drawing = generator, first_drawing

    def __len__(self):
        return 12

    def __getitem__(self, index):
        draw = {"torch": lambda: torch.rand(()).item(), "python": random.random, "numpy": np.random.rand}
        return (draw[self.generator]() if index >= self.first_drawing else 0.0), index


class Shuffled(IterableDataset):
    def __iter__(self):
        numbers = list(range(10))
        random.shuffle(numbers)
        for number in numbers:
            yield torch.rand(2), number


class Faulty(Dataset):
    def __init__(self, at=5, fatal=False):
        self.at, self.fatal = at, fatal

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == self.at and self.fatal:
            os._exit(9)
        return 1 / (index - self.at)


def nested():
    return [{"x": {"box": Box(torch.tensor(i), i + 0.5)}, "name": f"n{i}"} for i in range(6)]


def table():
    import datasets

    return datasets.Dataset.from_dict({"features": [[i, 1.5] for i in range(6)], "label": [0, 1, 2] * 2})


def token_lists():
    return [{"input_ids": [5, 6, 7], "note": "a"}, {"input_ids": [8, 9], "note": "b"}]


def as_list(samples):
    return samples


def count(samples):
    return len(samples)


def segments(size=21):
    generator = torch.Generator().manual_seed(size)
    images = torch.randn(size, 2, 4, 4, generator=generator)
    return [{"image": image, "mask": (image > 0).sum(0)} for image in images]


def segment_step(model, batch):
    return F.cross_entropy(model(batch["image"]), batch["mask"])


def segment_eval_step(model, batch):
    scores = model(batch["image"])
    confusion = torch.bincount((3 * batch["mask"] + scores.argmax(1)).flatten(), minlength=9).view(3, 3)
    return {"loss": F.cross_entropy(scores, batch["mask"]), "sums": {"confusion": confusion}}


def miou(sums):
    confusion = sums["confusion"].double()
    return {"miou": (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).mean()}


def scored_tokens():
    return [{"input_ids": [5, 6], "label": 0.5}]

"""An ordinary torch script, with nothing of mpt in it. An LSTM learns to spell the names of functions."""

import re
import string
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

ALPHABET = " _" + string.ascii_lowercase  # a space starts and ends each name
PADDING = -100

Batch = tuple[Tensor, Tensor, Tensor]


def names(split: str) -> list[Tensor]:
    """The functions of Python's standard library. Every tenth is for validation."""
    files = Path(sysconfig.get_path("stdlib")).glob("*.py")
    found = {name for file in files for name in re.findall(r"def ([a-z_]+)\(", file.read_text("latin-1"))}
    chosen = [name for number, name in enumerate(sorted(found)) if (number % 10 == 0) == (split == "val")]
    return [torch.tensor([ALPHABET.index(letter) for letter in f" {name} "]) for name in chosen]


def collate(samples: list[Tensor]) -> Batch:
    inputs = pad_sequence([sample[:-1] for sample in samples], batch_first=True)
    targets = pad_sequence([sample[1:] for sample in samples], batch_first=True, padding_value=PADDING)
    return inputs, torch.tensor([len(sample) - 1 for sample in samples]), targets


class Speller(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.letters = nn.Embedding(len(ALPHABET), width)
        self.lstm = nn.LSTM(width, width)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.letters(inputs), lengths.cpu(), True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def mean_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, lengths, targets = batch
    return F.cross_entropy(model(inputs, lengths).transpose(1, 2), targets, ignore_index=PADDING)


def main(epochs: int = 4, shuffle: bool = True) -> Speller:
    loader = DataLoader(names("train"), batch_size=64, shuffle=shuffle, collate_fn=collate)
    held_out = collate(names("val"))
    torch.manual_seed(0)
    model = Speller()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for epoch in range(epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            mean_loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        model.eval()
        with torch.no_grad():
            print(f"epoch {epoch + 1}: validation loss {mean_loss(model, held_out):.4f}")
    return model


if __name__ == "__main__":
    main()
